// NVIDIA's own libraries, as far as they go without a GPU.

#include <gmock/gmock.h>

#include "comm/nccl/nccl_api.hpp"
#include "kernels/cuda/cublas_lt.hpp"
#include "kernels/cuda/fused_attention.hpp"

namespace lockstep::test {
namespace {

TEST(NvidiaLibraries, LoadAndHaveEveryFunctionThatIsUsed) {
  EXPECT_THAT(cuda::CublasLt::version(), testing::ContainsRegex("cuBLASLt 1[2-9]"));
  int version = 0;
  EXPECT_EQ(cuda::nccl().ncclGetVersion(&version), ncclSuccess);
  EXPECT_GE(version, 21400);
  try {
    cuda::make_fused_attention(true, {});
  } catch (const Error& error) {
    EXPECT_THAT(error.what(),
                testing::ContainsRegex("cuDNN failed in start-up|did not find cuDNN"));
  }
}

TEST(NvidiaLibraries, OneThatIsMissingIsNamedWithTheCure) {
  EXPECT_THAT(
      [] { cuda::SharedLibrary("libabsent.so.1", "/nowhere"); },
      testing::ThrowsMessage<Error>(testing::ContainsRegex("libabsent.so.1.*LD_LIBRARY_PATH")));
}

}  // namespace
}  // namespace lockstep::test
