// When the step does its work: early where it can, and never too early.

#include <gmock/gmock.h>

#include "ranks/allocation_counter.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

constexpr ParamId kTensors = 3;

/// Each tensor is a bucket and a half.
std::vector<ParamSpec> straddling_tensors() {
  const Index size = kBlockSize * ranks() * 3 / 2;
  return {{"a", {size}}, {"b", {size}}, {"c", {size}}};
}

enum class Laggard : std::uint8_t { nobody, gradients, reduction, update, gather };

/// Trains with gradients that depend on the weights, which another stream writes, and late.
std::string train(bool overlap, Laggard laggard, bool callers) {
  Options options = test_options();
  options.max_norm = 1;
  options.check_every = 0;
  options.overlap = options.defer_gather = overlap;
  Rig rig(straddling_tensors(), options, {.callers = callers});
  const auto lag = [&](Laggard who, Stream& stream) {
    if (who == laggard) delay(stream);
  };
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    lag(Laggard::reduction, stream);
    rig.communicator.real->reduce_scatter(data, stream);
  };
  rig.communicator.on_all_gather = [&](TensorView data, Stream& stream) {
    lag(Laggard::gather, stream);
    rig.communicator.real->all_gather(data, stream);
  };
  rig.ops.on_adamw = [&](const AdamWArgs& args, Stream& stream) {
    lag(Laggard::update, stream);
    rig.ops.real.adamw(args, stream);
  };

  const auto writer = rig.backend.device->create_stream();
  const auto event = rig.backend.device->create_event();
  for (int step = 0; step < 3; ++step) {
    rig.begin_micro_batch(MicroBatch::last);
    for (ParamId turn = 0; turn < kTensors; ++turn) {
      const ParamId id = (turn + rank()) % kTensors;  // Ranks finish tensors in different orders.
      const TensorView weight = rig.weight(id);
      rig.stream->record(*event);
      writer->wait(*event);
      lag(Laggard::gradients, *writer);
      rig.ops.convert(weight, rig.gradient(id).view, *writer);
      writer->record(*event);
      rig.stream->wait(*event);
      rig.finish_gradient(id);
    }
    rig.launch_step();
  }
  return rig.local_bits();
}

TEST(Overlap, S18ChangesNoBitWhicheverStreamIsLate) {
  const std::string expected = train(false, Laggard::nobody, false);
  for (const Laggard laggard :
       {Laggard::gradients, Laggard::reduction, Laggard::update, Laggard::gather}) {
    for (const bool callers : {false, true})
      EXPECT_TRUE(train(true, laggard, callers) == expected) << static_cast<int>(laggard);
  }
}

TEST(Overlap, ABucketLeavesAsSoonAsItIsFinishedInTheLastMicroBatch) {
  Options options = test_options();
  options.check_every = 0;
  const Index size = kBlockSize * ranks();
  Rig rig({{"a", {size}}, {"b", {size}}, {"c", {size}}}, options);
  int launched = 0;
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    ++launched;
    rig.communicator.real->reduce_scatter(data, stream);
  };
  std::vector<int> counts;
  for (const MicroBatch position : {MicroBatch::more_follow, MicroBatch::last}) {
    rig.begin_micro_batch(position);
    for (const ParamId id : {2, 0, 1}) {
      rig.add_gradient(id, Values(size, 1));
      rig.finish_gradient(id);
      counts.push_back(launched);
    }
  }
  EXPECT_THAT(counts, testing::ElementsAre(0, 0, 0, 1, 1, 3));
  EXPECT_FALSE(rig.step().skipped());
}

TEST(Overlap, NoBucketLeavesAheadOfAComparisonOfTheReplicas) {
  Rig rig({{"w", {1}}}, {.check_every = 0, .compare_every = 2});
  int launched = 0;
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    ++launched;
    rig.communicator.real->reduce_scatter(data, stream);
  };
  for (const int expected : {1, 1, 3}) {
    rig.add_gradient(0, {1});
    rig.finish_gradient(0);
    EXPECT_EQ(launched, expected);
    rig.step();
  }
}

TEST(Overlap, ByDefaultTheStreamHasAllWeightsAfterAStep) {
  Options options = test_options();
  options.check_every = 0;
  Rig rig({{"w", {2 * kBlockSize * ranks()}}}, options, {.first_weight = 1});
  const TensorView weights = rig.weight(0);
  rig.communicator.on_all_gather = [&](TensorView data, Stream& stream) {
    delay(stream);
    rig.communicator.real->all_gather(data, stream);
  };
  rig.add_gradient(0, Values(weights.size(), 1));
  rig.launch_step();
  EXPECT_THAT(rig.read(weights), testing::Each(testing::Lt(1)));
}

TEST(Overlap, ATallyWrittenAfterTheLastBucketHasLeftStillCounts) {
  Rig rig({{"w", {1}}}, {.nominal_count = 4, .tallies = ranks(), .check_every = 0});
  const TensorView tally = rig.upload(DType::fp64, {6, 2});
  rig.begin_micro_batch(MicroBatch::last);
  rig.add_gradient(0, {1});
  rig.finish_gradient(0);
  delay(*rig.stream);
  rig.stream->copy(rig.optimizer.tally(rank()), tally.data, tally.bytes());
  EXPECT_EQ(rig.step().count, 2 * ranks());
}

TEST(Overlap, WritingWeightsWaitsForTheGatherBefore) {
  const Index size = kBlockSize * ranks();
  Rig rig({{"w", {size}}}, {.defer_gather = true, .check_every = 0}, {.first_weight = 1});
  const TensorView weights = rig.weight(0);
  rig.communicator.on_all_gather = [&](TensorView data, Stream& stream) {
    delay(stream);
    rig.communicator.real->all_gather(data, stream);
  };
  rig.add_gradient(0, Values(size, 1));
  rig.launch_step();
  const StateView& state = rig.optimizer.settled_state();
  EXPECT_THAT(rig.read(weights), testing::Each(testing::Lt(1)));
  write_whole(state, "master", 0, std::vector<float>(size, 7));
  EXPECT_THAT(rig.read(weights), testing::Each(7));
}

TEST(Overlap, ASteadyStepAllocatesNothing) {
  if (allocations == 0) GTEST_SKIP() << "allocations cannot be counted under a sanitizer";
  if (on_gpu()) GTEST_SKIP() << "CUDA's libraries, and their emulation, allocate on the host";
  for (const int variant : {0, 1, 2}) {
    Rig rig(straddling_tensors(), {.bucket_size = 1},
            {.callers = variant == 2, .transport = {variant % 2}});
    long before = 0;
    for (int step = 0; step < 5; ++step) {
      if (step == 2) before = allocations;
      rig.begin_micro_batch(MicroBatch::last);
      for (ParamId id = kTensors - 1; id > 0; --id) {
        rig.ops.convert(rig.weight(id), rig.gradient(id).view, *rig.stream);
        rig.finish_gradient(id);
      }
      rig.step();
    }
    EXPECT_EQ(allocations - before, 0);
  }
}

}  // namespace
}  // namespace lockstep::test
