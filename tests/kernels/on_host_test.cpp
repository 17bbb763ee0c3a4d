// What only the emulation can see or stage, and that it refuses what a GPU would.

#include <cublasLt.h>
#include <gmock/gmock.h>

#include <optional>

#include "cuda_on_host/emulation.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/each_target.hpp"

namespace lockstep::test {
namespace {

using emulation::counts;
using emulation::faults;
using testing::_;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

class EveryKernelRuns final : public testing::Environment {
 public:
  void TearDown() override {
    const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
    if (tests.test_to_run_count() < tests.total_test_count()) return;
    EXPECT_THAT(emulation::idle_kernels(), IsEmpty());
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const auto* const every_kernel_runs = testing::AddGlobalTestEnvironment(new EveryKernelRuns);

class FastPathChoice : public testing::Test {
 protected:
  ~FastPathChoice() override { faults() = {}; }

  std::vector<std::string> enable() const {
    return subject.model_ops->enable_fast_paths(DType::bf16, subject.device->main_stream());
  }

  std::vector<std::string> states() const {
    std::vector<std::string> all;
    for (const FastPathStatus& status : subject.model_ops->fast_paths(DType::bf16))
      all.push_back(status.state);
    return all;
  }

  /// Checks each operation that has a fast path, and returns how many took it.
  std::pair<Index, Index> fused_epilogues_and_attentions() const {
    const emulation::Counts before = counts();
    for (const Ending ending : {Ending::addend, Ending::gelu, Ending::gelu_gradient}) {
      EXPECT_EQ(try_matmul(subject, DType::bf16, DType::bf16,
                           {.m = 8,
                            .n = 8,
                            .k = 8,
                            .bias = ending != Ending::gelu_gradient,
                            .ending = ending,
                            .rounds_inside = true}),
                "");
    }
    EXPECT_EQ(
        try_matmul(
            subject, DType::bf16, DType::fp32,
            {.m = 8, .n = 8, .k = 8, .transpose_a = true, .bias_grad = BiasGradient::Source::a}),
        "");
    for (const Index head_size : {8, 7})
      EXPECT_EQ(try_attention(subject, DType::bf16, {5, 2, head_size}), "");
    return {counts().fused_epilogues - before.fused_epilogues,
            counts().fused_attentions - before.fused_attentions};
  }

  std::optional<Backend> made{fresh_backend()};
  const Backend& subject = *made;
};

TEST_F(FastPathChoice, NoneIsTakenBeforeItHasBeenTriedAndAllAreAfter) {
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(0, 0));
  EXPECT_THAT(enable(), IsEmpty());
  EXPECT_THAT(states(), Each("on"));
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(4, 1));
  EXPECT_THAT(states(),
              ElementsAre("on", "on", "on", "on", testing::ContainsRegex("^partly: .*heads of 7")));
}

TEST_F(FastPathChoice, OneThatIsDisabledIsNotTaken) {
  made.emplace(fresh_backend({.disabled = {FastPath::gelu_gradient, FastPath::attention}}));
  EXPECT_THAT(enable(), IsEmpty());
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(3, 0));
  EXPECT_THAT(states(), ElementsAre("on", "on", "off: as asked", "on", "off: as asked"));
}

TEST_F(FastPathChoice, AWrongEpilogueIsNamedAndAvoided) {
  faults().wrong_epilogues = true;
  EXPECT_THAT(enable(), ElementsAre(HasSubstr("bias-epilogue is not used in bf16"),
                                    HasSubstr("gelu-epilogue"), HasSubstr("differs from the plain"),
                                    HasSubstr("bias-grad-epilogue")));
  EXPECT_THAT(states(), ElementsAre(StartsWith("off: its result differs"), _, _, _, "on"));
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(0, 1));
}

TEST_F(FastPathChoice, WrongFusedAttentionIsNamedAndAvoided) {
  faults().wrong_fused_attention = true;
  EXPECT_THAT(enable(), ElementsAre(HasSubstr("fused-attention is not used in bf16")));
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(4, 0));
}

TEST_F(FastPathChoice, AnEpilogueThatCouldNotBeTriedStaysOff) {
  faults().no_epilogues = true;
  EXPECT_THAT(enable(), IsEmpty());
  faults().no_epilogues = false;
  EXPECT_EQ(states().front(), "off: the library has no fast kernel for it");
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(0, 1));
}

TEST_F(FastPathChoice, AShapeThatTheHeuristicHasNoKernelForTakesThePlainPath) {
  EXPECT_THAT(enable(), IsEmpty());
  faults().no_epilogues = true;
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(0, 1));
  EXPECT_THAT(states(), Each(StartsWith("partly: ")));
}

TEST_F(FastPathChoice, AnAlgorithmThatIsOfferedAndThenRefusedGivesWayToThePlainPath) {
  EXPECT_THAT(enable(), IsEmpty());
  faults().refused_epilogues = true;
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(0, 1));
}

TEST_F(FastPathChoice, AnEpilogueThatOnlyAnOlderKernelHasGivesWayToThePlainPath) {
  faults().old_bias_gradient_kernels = true;
  EXPECT_THAT(enable(), IsEmpty());
  EXPECT_THAT(states(), ElementsAre("on", "on", "on", StartsWith("off: the library"), "on"));
  EXPECT_THAT(fused_epilogues_and_attentions(), testing::Pair(3, 1));
}

TEST_F(FastPathChoice, AttentionWhoseBitsVaryIsFound) {
  EXPECT_THAT(enable(), IsEmpty());
  EXPECT_EQ(try_attention_twice(subject, DType::bf16, {9, 2, 8}), "");
  faults().varying_fused_attention = true;
  EXPECT_THAT(try_attention_twice(subject, DType::bf16, {9, 2, 8}), HasSubstr("second run"));
}

TEST(Scratch, RequestsThatKeepGrowingTakeBoundedMemory) {
  const Backend own = fresh_backend();
  const Index before = own.device->free_memory().value_or(0);
  constexpr Index kMostMiB = 200;
  for (Index mib = 1; mib <= kMostMiB; ++mib)
    cuda::CudaStream::of(own.device->main_stream()).scratch<std::byte>(mib << 20);
  EXPECT_LT(before - own.device->free_memory().value_or(0), (5 * kMostMiB) << 20);
}

TEST(Emulation, RunsNothingUntilTheHostWaits) {
  const Buffer pinned = backend().device->allocate_pinned(1);
  *pinned.as<char>() = 1;
  stream().zero(pinned.data(), 1);
  EXPECT_EQ(*pinned.as<char>(), 1);
  stream().synchronize();
  EXPECT_EQ(*pinned.as<char>(), 0);
}

TEST(EmulationDeathTest, KeepsHostAndDeviceMemoryApart) {
  Trial trial = new_trial();
  const TensorView on_device = trial.blank(DType::fp32, 1, 64);
  const HostTensor on_host(DType::fp32, 1, 64);
  EXPECT_DEATH(*on_device.as<volatile float>() = 1, "");
  EXPECT_DEATH(backend().optimizer_ops->convert(on_host.view(), on_device, stream()), "pageable");
  const auto overrun = [&] {
    backend().optimizer_ops->convert(on_device.elements({0, 65}), on_device, stream());
    stream().synchronize();
  };
  EXPECT_DEATH(overrun(), "");
}

TEST(Emulation, CublasLtRefusesWhatItsManualForbids) {
  const auto verdict = [](cudaDataType input, cudaDataType output, std::int64_t aux_ld) {
    std::array<cublasLtMatrixLayout_t, 2> layouts{};
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatrixLayoutCreate(layouts.data(), input, 8, 8, 8);
    cublasLtMatrixLayoutCreate(&layouts[1], output, 8, 8, 8);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulPreferenceCreate(&preference);
    const std::uint32_t epilogue = CUBLASLT_EPILOGUE_DGELU;
    const void* aux = &epilogue;
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
                                   static_cast<const void*>(&aux), 8);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &aux_ld, 8);
    EXPECT_EQ(
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &aux_ld, 4),
        CUBLAS_STATUS_INVALID_VALUE);
    cublasLtMatmulHeuristicResult_t result{};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(nullptr, operation, layouts[0], layouts[0], layouts[1],
                                       layouts[1], preference, 1, &result, &found);
    std::ranges::for_each(layouts, cublasLtMatrixLayoutDestroy);
    cublasLtMatmulDescDestroy(operation);
    cublasLtMatmulPreferenceDestroy(preference);
    return status;
  };
  EXPECT_EQ(verdict(CUDA_R_16BF, CUDA_R_32F, 8), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(verdict(CUDA_R_16BF, CUDA_R_16F, 8), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(verdict(CUDA_R_32F, CUDA_R_16BF, 8), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(verdict(CUDA_R_16BF, CUDA_R_16BF, 12), CUBLAS_STATUS_INVALID_VALUE);
  cublasLtMatrixLayout_t layout = nullptr;
  EXPECT_EQ(cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 8, 8, 7), CUBLAS_STATUS_INVALID_VALUE);
}

}  // namespace
}  // namespace lockstep::test
