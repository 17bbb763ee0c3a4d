// The conformance suite of HostGroup: what the whole job, and any part of it, must do.

#include <gmock/gmock.h>

#include <chrono>
#include <cmath>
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

TEST_P(Groups, SumOverTheirRanks) {
  std::array<double, 2> values{1, std::ldexp(1.0, group->rank())};
  group->sum(values);
  EXPECT_THAT(values, testing::ElementsAre(group->size(), std::ldexp(1.0, group->size()) - 1));
}

TEST_P(Groups, MoveMoreThanASocketHolds) {
  const auto text_of = [](int source) {
    return std::string(5 << 20, static_cast<char>('a' + source));
  };
  const std::vector<std::string> texts = group->all_gather(text_of(group->rank()));
  for (int source = 0; source <= last; ++source) EXPECT_TRUE(texts[source] == text_of(source));
  EXPECT_TRUE(group->broadcast(text_of(group->rank())) == text_of(0));
}

TEST_P(Groups, LetNoRankPassABarrierOrEndASendAlone) {
  const auto now = [] { return std::chrono::steady_clock::now(); };
  const auto arrive_late = [&] {
    if (group->rank() == last) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return now();
  };
  auto arrived = arrive_late();
  group->barrier();
  auto left = now();
  EXPECT_GE(left, group->all_gather(arrived)[last]);

  int word = 0;
  arrived = arrive_late();
  if (last > 0 && group->is_root()) group->send(last, &word, sizeof word);
  if (last > 0 && group->rank() == last) group->receive(0, &word, sizeof word);
  left = now();
  EXPECT_GE(group->all_gather(left).front(), group->all_gather(arrived)[last]);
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
  const auto job = make_job();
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
