// What only the CUDA back end has, on a real GPU and in the emulation alike.

#include <gmock/gmock.h>

#include "core/device_array.hpp"
#include "core/error.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/each_target.hpp"

namespace lockstep::test {
namespace {

using testing::ContainsRegex;

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_gpu()) GTEST_SKIP() << "needs LOCKSTEP_TEST_DEVICE=cuda";
  }
};

TEST_F(Cuda, RaggedTablesEndInEmptyDocuments) {
  Trial trial = new_trial();
  const auto offsets = [&] { return trial.array(std::vector<Index>(4)); };
  const cuda::RaggedTables tables{trial.array<std::int32_t>({5, 7, 10, 99}),
                                  2,
                                  3,
                                  trial.array<std::int32_t>({9, 9, 9}),
                                  {offsets(), offsets(), offsets()},
                                  {Index{1} << 30, 2, 1}};
  cuda::fill_ragged_tables(tables, cuda::CudaStream::of(stream()));
  EXPECT_THAT(download(stream(), tables.lengths, 3), testing::ElementsAre(2, 3, 0));
  EXPECT_THAT(download(stream(), tables.offsets[1], 4), testing::ElementsAre(10, 14, 20, 20));
  EXPECT_EQ(download(stream(), tables.offsets[0], 1).front(), Index{5} << 30);
}

TEST_F(Cuda, SumsRanksInFp32AndRoundsOnce) {
  for (const DType dtype : kAllDTypes) {
    for (const Index cols : {21, 24}) {
      Trial trial = new_trial();
      Values terms(17 * cols, 1);
      std::fill_n(terms.begin(), cols, 2048);
      const TensorView sum = trial.blank(dtype, 1, cols);
      cuda::sum_in_order(trial.tensor(dtype, 17, cols, terms), sum, cuda::CudaStream::of(stream()));
      EXPECT_EQ(trial.read(sum), Values(cols, 2064));
    }
  }
}

TEST_F(Cuda, ABeaconChangesEvenIfItsCodeDoesNot) {
  const Buffer beacon = backend().device->allocate_pinned(sizeof(cuda::Beacon));
  *beacon.as<cuda::Beacon>() = 0;
  for (int time = 0; time < 2; ++time)
    cuda::signal(beacon.as<cuda::Beacon>(), 7, cuda::CudaStream::of(stream()));
  stream().synchronize();
  EXPECT_EQ(*beacon.as<cuda::Beacon>(), 2 * cuda::kBeaconCodes + 7);
}

TEST_F(Cuda, RunningOutOfMemoryNamesTheNeedTheRoomAndTheCure) {
  const Backend own = fresh_backend();
  own.device->set_memory_cure("lower --micro-batch");
  EXPECT_THAT([&] { own.device->allocate(Index{3} << 40); },
              testing::ThrowsMessage<Error>(ContainsRegex(
                  "3.0 TiB more is needed, and [0-9.]+ .iB is free; lower --micro-batch")));
  EXPECT_EQ(try_sums(own, DType::fp32, 3, 3), "");
}

TEST_F(Cuda, Tf32IsUsedOnlyOnRequest) {
  const MatmulCase shape{.m = 256, .n = 256, .k = 256};
  EXPECT_EQ(try_matmul(backend(), DType::fp32, DType::fp32, shape), "");
  EXPECT_NE(try_matmul(fresh_backend({.tf32 = true}), DType::fp32, DType::fp32, shape), "");
}

TEST_F(Cuda, ArraysThatAreNotAlignedGiveTheSameBits) {
  for (const DType dtype : kAllDTypes) {
    std::vector<Values> outcomes;
    for (const Index offset : {0, 1}) {
      Trial trial = new_trial();
      const auto array = [&](DType type, Values values) {
        values.insert(values.begin(), offset, kNan);
        return trial.tensor(type, 1, std::ssize(values), values)
            .elements({offset, std::ssize(values)});
      };
      const TensorView gradients = array(dtype, random_values(kBlockSize, 1));
      const TensorView master = array(DType::fp32, random_values(kBlockSize, 2));
      const TensorView weights = array(dtype, Values(kBlockSize));
      const Blocks block = Blocks::of_array(kBlockSize);
      auto* stats = trial.array<BlockStats>({{}});
      backend().optimizer_ops->analyse({block, {gradients.data, dtype}, stats}, stream());
      backend().optimizer_ops->adamw(
          {.blocks = block,
           .coefficients = trial.array<UpdateCoefficients>(
               {{.active = true, .rest1 = 0.1F, .rest2 = 0.01F, .step_size = 1, .eps = 1}}),
           .gradients = {gradients.data, dtype},
           .weights = {weights.data, dtype},
           .m = {array(DType::fp32, Values(kBlockSize)).data},
           .v = {array(DType::fp32, Values(kBlockSize)).data},
           .master = {master.data}},
          stream());
      outcomes.push_back(trial.read(weights));
      outcomes.back().push_back(download(stream(), stats, 1).front().sum_squares);
    }
    EXPECT_EQ(outcomes[0], outcomes[1]);
  }
}

TEST_F(Cuda, S12BothPassesReachPastTwoToThe31) {
  constexpr Index kSize = (Index{1} << 31) + 5;
  if (backend().device->free_memory() < 17 * kSize) GTEST_SKIP() << "needs 34 GiB on the GPU";
  // Only the last block is in use, so only its memory is ever touched.
  std::vector<Buffer> arrays;
  for (const float value : {3.0F, 0.0F, 0.0F, 10.0F}) {
    stream().copy_now(
        arrays.emplace_back(backend().device->allocate(bytes_of<float>(kSize))).as<float>() +
            kSize - 5,
        std::vector(5, value).data(), bytes_of<float>(5));
  }
  Trial trial = new_trial();
  const Blocks last{trial.array<Block>({{.position = kSize - 5, .length = 5}}), 1};
  auto* stats = trial.array<BlockStats>({{}});
  backend().optimizer_ops->analyse({last, {arrays[0].data()}, stats}, stream());
  backend().optimizer_ops->adamw(
      {last,
       trial.array<UpdateCoefficients>({{.active = true, .rest1 = 1, .rest2 = 1, .step_size = 2}}),
       {arrays[0].data()},
       {arrays[3].data()},
       {arrays[1].data()},
       {arrays[2].data()}},
      stream());
  EXPECT_EQ(download(stream(), stats, 1).front().sum_squares, 45);
  EXPECT_EQ(trial.read(arrays[3].view(DType::fp32).elements({kSize - 5, kSize})), Values(5, 8));
}

}  // namespace
}  // namespace lockstep::test
