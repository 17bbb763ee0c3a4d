// The product's attention graphs, built into plans by the real cuDNN for GPUs that are not here.

#include <gmock/gmock.h>

#include "io/json.hpp"
#include "kernels/cuda/fused_attention.hpp"
#include "train/micro_batch.hpp"

namespace lockstep::test {
namespace {

cuda::DescribedGpu described(const char* name, int architecture, int multiprocessors,
                             int shared_kib, int cache_mib) {
  const Json properties = {{"deviceName", name},
                           {"deviceVer", 10 * architecture},
                           {"driverVer", CUDART_VERSION},
                           {"cudaDeviceId", 0},
                           {"pciDeviceId", 0},
                           {"isTccDriver", 0},
                           {"supportCoopLaunch", 1},
                           {"multiProcessorCount", multiprocessors},
                           {"smClockRateKHz", 1'400'000},
                           {"memClockRateKHz", 1'600'000},
                           {"totalGlobalMem", Index{80} << 30},
                           {"l2CacheSize", cache_mib << 20},
                           {"maxSharedMemoryPerBlock", 48 << 10},
                           {"maxSharedMemoryPerBlockOptin", shared_kib << 10},
                           {"reservedSharedMemoryPerBlock", 1024},
                           {"maxRegistersPerSM", 65536},
                           {"regsPerBlock", 65536},
                           {"warpSize", 32},
                           {"maxCtasPerSM", 32},
                           {"maxThreadsPerSM", 2048},
                           {"maxThreadsPerBlock", 1024},
                           {"maxBlockSize", {1024, 1024, 64}},
                           {"maxGridSize", {2'147'483'647, 65535, 65535}}};
  return {architecture, properties.dump()};
}

cuda::DescribedGpu h100() { return described("NVIDIA H100 80GB HBM3", 90, 132, 227, 50); }
cuda::DescribedGpu a100() { return described("NVIDIA A100-SXM4-80GB", 80, 108, 163, 40); }

struct Workload {
  const char* model;
  Index sequences, seq_len, heads, kv_heads, head_size;
  DType dtype = DType::bf16;

  AttentionArgs args() const {
    const Index rows = sequences * seq_len;
    return {seq_len,
            heads,
            {nullptr, dtype, rows, (heads + 2 * kv_heads) * head_size},
            {nullptr, dtype, rows, heads * head_size},
            {}};
  }

  /// Without the fixed part, which is for other things.
  double estimate(bool deterministic) const {
    WorkSizes sizes = gpu_work_sizes(deterministic);
    sizes.workspace_bytes = 0;
    return workspace_bytes({.heads = heads, .kv_heads = kv_heads, .head_size = head_size}, dtype,
                           sequences, seq_len, sizes);
  }
};

constexpr std::array kWorkloads{Workload{"GPT-2", 64, 1024, 12, 12, 64},
                                Workload{"Llama 3.2 1B", 8, 2048, 32, 8, 64},
                                Workload{"Llama 3.1 8B", 1, 8192, 32, 8, 128},
                                Workload{"Qwen2.5 0.5B", 5, 1000, 14, 2, 64, DType::fp16},
                                Workload{"Qwen2.5 7B", 2, 4096, 28, 4, 128}};

void check_plans(const cuda::DescribedGpu& gpu, bool deterministic) {
  for (const Workload& work : kWorkloads) {
    SCOPED_TRACE(work.model);
    const auto bytes =
        static_cast<double>(cuda::plan_fused_attention(work.args(), deterministic, gpu));
    std::cout << fmt::format("{}: {:.0f} MiB, estimated at {:.0f}\n", work.model, bytes / 0x1p20,
                             work.estimate(deterministic) / 0x1p20);
    EXPECT_LE(bytes, work.estimate(deterministic));
    if (deterministic) {
      EXPECT_GT(bytes, 0.8 * work.estimate(deterministic));
    }
  }
}

TEST(CudnnPlans, OnAnH100) { check_plans(h100(), true); }
TEST(CudnnPlans, OnAnH100WithoutTheSameBits) { check_plans(h100(), false); }
TEST(CudnnPlans, OnAnA100) { check_plans(a100(), true); }
TEST(CudnnPlans, OnAnA100WithoutTheSameBits) { check_plans(a100(), false); }

AttentionArgs packed(const Workload& work) {
  static constexpr std::int32_t kNotRead = 0;
  AttentionArgs args = work.args();
  args.documents.positions = &kNotRead;
  return args;
}

TEST(CudnnPlans, ForPackedDocuments) {
  for (const auto& [gpu, deterministic, work] : {std::tuple(h100(), true, kWorkloads[1]),
                                                 {h100(), false, kWorkloads[3]},
                                                 {a100(), false, kWorkloads[0]}}) {
    EXPECT_LE(cuda::plan_fused_attention(packed(work), deterministic, gpu),
              work.estimate(deterministic))
        << work.model;
  }
  EXPECT_THAT([] { cuda::plan_fused_attention(packed(kWorkloads[0]), true, a100()); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("Deterministic")));
}

TEST(CudnnPlans, ForQwen3AndForMistralsWindow) {
  const Workload qwen3{"Qwen3 0.6B", 4, 4096, 16, 8, 128};
  EXPECT_LE(cuda::plan_fused_attention(qwen3.args(), true, h100()), qwen3.estimate(true));
  const Workload mistral{"Mistral 7B", 1, 8192, 32, 8, 128};
  for (auto [gpu, args] :
       {std::pair(h100(), mistral.args()), {a100(), mistral.args()}, {h100(), packed(mistral)}}) {
    args.window = 4096;
    EXPECT_LE(cuda::plan_fused_attention(args, true, gpu), mistral.estimate(true));
  }
}

TEST(CudnnPlans, AHeadThatHasNoEngineIsRefused) {
  EXPECT_THAT(
      [] { cuda::plan_fused_attention(Workload{"", 1, 64, 2, 2, 12}.args(), true, h100()); },
      testing::ThrowsMessage<Error>(testing::HasSubstr("multiple of 8")));
}

}  // namespace
}  // namespace lockstep::test
