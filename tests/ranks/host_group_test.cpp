// The conformance suite of HostGroup: what the whole job, and any part of it, must do.

#include <gmock/gmock.h>

#include <chrono>
#include <thread>

#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

/// The ranks are dealt out to so many groups.
class Groups : public testing::TestWithParam<int> {
 protected:
  // The group that it was split from has ended by then.
  std::unique_ptr<HostGroup> group = world().split(0)->split(-(rank() % GetParam()));
  int last = group->size() - 1;
};

TEST_P(Groups, NumberTheirRanksInTheJobsOrder) {
  std::vector<int> members;
  for (int other = rank() % GetParam(); other < ranks(); other += GetParam())
    members.push_back(other);
  EXPECT_EQ(group->rank(), rank() / GetParam());
  EXPECT_EQ(group->job_ranks(), members);
  EXPECT_EQ(group->all_gather(rank()), members);
  EXPECT_EQ(group->host_ranks(), group->all_gather(group->rank()));
  EXPECT_EQ(group->broadcast(std::to_string(rank())), std::to_string(members.front()));
}

TEST_P(Groups, AllGatherTextsOfAnyLength) {
  const std::vector<std::string> texts = group->all_gather(std::string(group->rank(), 'x'));
  for (int source = 0; source <= last; ++source) EXPECT_EQ(texts[source], std::string(source, 'x'));
}

TEST_P(Groups, MatchMessagesInOrderAndApartFromAnotherGroups) {
  const int next = (group->rank() + 1) % group->size();
  const int previous = (group->rank() + last) % group->size();
  const auto twin = group->split(0);
  std::array sent{group->rank(), 100, 200};
  std::array<int, 3> received{};
  const auto early = twin->make_batch(2);
  early->start_send(next, &sent[2], sizeof(int), "a test");
  using Messages = std::vector<HostGroup::Message>;
  group->batch_send_recv(Messages{{next, sent.data(), 4}, {next, &sent[1], 4}},
                         Messages{{previous, received.data(), 4}, {previous, &received[1], 4}},
                         "a test");
  early->start_receive(previous, &received[2], sizeof(int), "a test");
  early->finish("a test");
  EXPECT_THAT(received, testing::ElementsAre(previous, 100, 200));
}

TEST_P(Groups, BringOneRanksErrorToAllAndNameItAsTheJobDoes) {
  const auto reaches_all = testing::Property(&Error::reach, Reach::all_ranks);
  const int culprit = group->job_ranks().back();
  const std::string message =
      culprit == 0 ? "bad file" : fmt::format("bad file (on rank {})", culprit);
  EXPECT_THAT(
      [&] { group->run_and_sync_errors([&] { require(group->rank() < last, "bad file"); }); },
      testing::Throws<InputError>(
          testing::AllOf(reaches_all, testing::Property(&Error::what, testing::StrEq(message)))));
  const auto exhaust_root = [&] {
    if (group->is_root()) throw std::bad_alloc();
  };
  EXPECT_THAT([&] { group->run_and_sync_errors(exhaust_root); },
              testing::Throws<Error>(reaches_all));
  EXPECT_EQ(group->run_and_sync_errors([] { return rank(); }), rank());
}

INSTANTIATE_TEST_SUITE_P(Split, Groups, testing::Values(1, 2, 3));

TEST(HostGroup, APartKeepsTheJobsTimeOutAndBlamesItsOwnLateRank) {
  if (ranks() != 3 || on_gpu()) GTEST_SKIP() << "runs on three CPU ranks";
  const auto job = make_mpi_group();
  const auto even = job->split(rank() % 2);
  int word = 0;
  if (rank() == 0) {
    job->set_timeout(0.1);
    EXPECT_THAT([&] { even->receive(1, &word, sizeof word); },
                testing::ThrowsMessage<Error>(
                    testing::HasSubstr("0.1 s of waiting for rank 2 in a receive")));
  } else {
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  world().barrier();
}

}  // namespace
}  // namespace lockstep::test
