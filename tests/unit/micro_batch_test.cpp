#include "train/micro_batch.hpp"

#include <gtest/gtest.h>

namespace lockstep::test {
namespace {

TEST(Workspace, OnAGpuItGrowsWithTheSquareOfA16BitSequenceUnlessBitsMayVary) {
  const auto bytes = [](DType dtype, const WorkSizes& sizes) {
    return workspace_bytes({.heads = 16, .head_size = 64}, dtype, 2, 8190, sizes);
  };
  EXPECT_EQ(bytes(DType::bf16, gpu_work_sizes(false)), 0x1p30 + 13 * 0x1p24);
  EXPECT_EQ(bytes(DType::bf16, gpu_work_sizes(true)), 0x1p30 + 5 * 0x1p24 + 0x1p32);
  EXPECT_EQ(bytes(DType::fp32, gpu_work_sizes(true)), 0x1p30);
  EXPECT_EQ(bytes(DType::bf16, {}), 0);
}

class DefaultMicroBatch : public testing::Test {
 protected:
  DefaultMicroBatch() {
    settings.global_batch = 512;
    settings.dtype = DType::bf16;
  }

  TrainSettings settings;
  const ModelConfig gpt2{};
  const WorkSizes sizes = gpu_work_sizes();
  const MicroBatches passes{settings, gpt2, sizes, 1024};
};

TEST_F(DefaultMicroBatch, IsTheLargestEvenShareThatFits) {
  EXPECT_EQ(passes.choose(2, 75e9), 64);
  EXPECT_EQ(passes.choose(16, 75e9), 32);
  EXPECT_EQ(passes.choose(2, passes.bytes(64)), 52);
  EXPECT_EQ(passes.choose(2, -1), 1);
  EXPECT_EQ(passes.choose(2, std::nullopt), 16);
  for (const double room : {3e9, 5e9, 11e9, 20e9})
    EXPECT_LE(passes.bytes(passes.choose(3, room)), room);
}

TEST_F(DefaultMicroBatch, GrowsWithRecomputation) {
  const Index plain = passes.choose(1, 12e9);
  settings.recompute_light = true;
  const Index light = passes.choose(1, 12e9);
  settings.recompute = true;
  EXPECT_LT(plain, light);
  EXPECT_LT(light, passes.choose(1, 12e9));
}

TEST_F(DefaultMicroBatch, FollowsNoMemoryIfItIsGivenOrTheRunIsOrdered) {
  settings.reduce = Reduction::ordered;
  for (const double room : {1.0, 75e9}) EXPECT_EQ(passes.choose(3, room), 16);
  settings.reduce = Reduction::scatter;
  settings.micro_batch = 100;
  EXPECT_EQ(passes.choose(3, 1), 100);
}

}  // namespace
}  // namespace lockstep::test
