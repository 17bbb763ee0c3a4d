#include <algorithm>
#include <cmath>

#include "doctor/muon_trials.hpp"
#include "kernels/each_target.hpp"
#include "kernels/stochastic_rounding.hpp"

namespace lockstep::test {
namespace {

TEST(MuonKernels, OrthogonalizeBatchesOfAnyShapeInPanels) {
  on_each_target([&](DType dtype) {
    if (dtype == DType::fp16) return;
    for (const auto& [rows, cols] :
         {std::pair<Index, Index>{1, 1}, {1, 9}, {7, 1}, {37, 70}, {130, 35}, {16, 16}}) {
      Trial trial = new_trial();
      try_orthogonalization(trial, *backend().optimizer_ops,
                            {dtype, rows, cols, rows > 30 ? 2 : 3});
      EXPECT_EQ(trial.fault(), "") << rows << " x " << cols;
    }
  });
}

TEST(MuonKernels, AdvanceTheMomentumAndMoveTheWeights) {
  on_each_target([&](DType dtype) {
    for (const Index size : {Index{3}, kBlockSize + 21}) {
      Trial trial = new_trial();
      try_muon_passes(trial, *backend().optimizer_ops, dtype, size);
      EXPECT_EQ(trial.fault(), "");
    }
  });
}

/// Of AdamW with a gradient of zero, from moments of 1 in bf16.
struct Decay {
  Values m;
  Values v;

  Decay(Index size, std::uint64_t updates, std::uint64_t seed, Index offset = 0,
        DType gradients = DType::fp32, DType weights = DType::fp32) {
    Trial trial = new_trial();
    const TensorView first = trial.tensor(DType::bf16, 1, size, Values(size, 1));
    const TensorView second = trial.tensor(DType::bf16, 1, size, Values(size, 1));
    AdamWArgs args{
        .blocks = {trial.array(std::vector<Block>{{0, offset, 0, static_cast<std::int32_t>(size)}}),
                   1},
        .coefficients = trial.array(std::vector<UpdateCoefficients>{
            {.active = true, .beta1 = 0.999F, .beta2 = 0.999F, .eps = 1}}),
        .gradients = {trial.tensor(gradients, 1, size, Values(size)).data, gradients},
        .weights = {trial.tensor(weights, 1, size, Values(size)).data, weights},
        .m = {first.data, DType::bf16},
        .v = {second.data, DType::bf16},
        .seed = seed};
    for (std::uint64_t update = 1; update <= updates; ++update) {
      args.update_numbers = trial.array(std::vector{update});
      backend().optimizer_ops->adamw(args, stream());
    }
    m = trial.read(first);
    v = trial.read(second);
  }
};

TEST(MomentsInBf16, DecayOnAverageByLessThanTheirLastPlace) {
  on_each_target([&](DType dtype) {
    if (dtype != DType::bf16) return;
    constexpr Index kSize = 2001;
    const Decay decay(kSize, 40, 0);
    const double right = std::pow(0.999, 40);
    double mean_m = 0;
    double mean_v = 0;
    double covariance = 0;
    for (Index i = 0; i < kSize; ++i) {
      mean_m += decay.m[i] / kSize;
      mean_v += decay.v[i] / kSize;
      covariance += (decay.m[i] - right) * (decay.v[i] - right) / kSize;
    }
    // Each element strays by about 0.011. To nearest, all would have stayed at 1.
    EXPECT_NEAR(mean_m, right, 1e-3);
    EXPECT_NEAR(mean_v, right, 1e-3);
    EXPECT_NEAR(covariance, 0, 0.1 * 0.011 * 0.011);
  });
}

TEST(MomentsInBf16, RoundByTheSeedAndThePositionAloneOnEveryDevice) {
  on_each_target([&](DType dtype) {
    const Values whole = Decay(100, 5, 7).v;
    for (const DType weights : kAllDTypes)
      EXPECT_EQ(Decay(67, 5, 7, 33, dtype, weights).v, Values(whole.begin() + 33, whole.end()));
    EXPECT_NE(Decay(100, 5, 8).v, whole);
    for (Index i = 0; i < 100; ++i) {
      float v = 1;
      for (std::uint64_t update = 1; update <= 5; ++update)
        v = round_stochastically(0.999F * v, rounding_noise(rounding_key(7, update, 0), i) >> 16);
      EXPECT_EQ(whole[i], v) << i;
    }
  });
}

}  // namespace

}  // namespace lockstep::test
