// What the TCP group must do beyond the conformance suite.

#include <gmock/gmock.h>

#include <sstream>

#include "comm/tcp/listener.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

auto throws_with(const std::string& words) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(words));
}

TEST(Tcp, ARankThatHasLeftIsNamedAtOnce) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  auto job = make_tcp_group(rendezvous());
  job->barrier();
  if (rank() == 1) job.reset();
  if (rank() == 0) {
    EXPECT_THAT([&] { job->barrier(); }, throws_with("lost rank 1 in a barrier"));
    EXPECT_THAT([&] { job->barrier(); }, throws_with("an earlier wait has failed"));
  }
  world().barrier();
}

TEST(Tcp, ARankThatHasLeftBeforeItsFirstMessageIsSilent) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  auto job = make_tcp_group(rendezvous(), {.timeout = 0.05});
  if (rank() == 1) job.reset();
  world().barrier();
  int word = 0;
  if (rank() == 0) {
    EXPECT_THAT([&] { job->receive(1, &word, sizeof word); }, throws_with("rank 1 (silent)"));
  }
}

TEST(Tcp, RanksInDifferentCallsAreToldSo) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  const auto job = make_tcp_group(rendezvous());
  EXPECT_THAT([&] { rank() == 0 ? job->barrier() : static_cast<void>(job->all_gather(1)); },
              throws_with("is in another call"));
  world().barrier();
}

TEST(Tcp, AnAddressThatOneRankCannotListenOnFailsAll) {
  Rendezvous meeting = rendezvous();
  if (rank() == ranks() - 1) meeting.listen_address = "192.0.2.1";  // Reserved for documentation.
  EXPECT_THAT([&] { make_tcp_group(meeting); }, throws_with("cannot listen on 192.0.2.1"));
}

TEST(Tcp, ACallerWithoutTheSecretIsNotTakenForARank) {
  Rendezvous meeting = rendezvous();
  std::string port;
  meeting.all_gather = [&, real = meeting.all_gather](const std::string& own) {
    std::istringstream(own) >> port;
    return real(own);
  };
  const auto job = make_tcp_group(meeting);
  const tcp::Endpoint own = tcp::resolve(meeting.address, port);
  const FileDescriptor mute = tcp::start_connecting(own);
  const FileDescriptor stranger = tcp::start_connecting(own);
  tcp::Greeting greeting{.secret = 0, .channel = 1, .caller = (rank() + 1) % ranks()};
  const auto greet_and_listen = [&] {
    for (Index sent = 0; !tcp::move_value(stranger, tcp::Direction::out, greeting, sent);) {
    }
    for (Index heard = 0; !tcp::move_value(stranger, tcp::Direction::in, greeting, heard);) {
    }
  };
  EXPECT_THAT(greet_and_listen, throws_with("closed the connection"));
  EXPECT_EQ(job->all_gather(rank()), job->job_ranks());
}

}  // namespace
}  // namespace lockstep::test
