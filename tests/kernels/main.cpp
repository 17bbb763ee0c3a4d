#include "kernels/cuda/cuda_backend.hpp"
#include "kernels/each_target.hpp"

namespace {
const lockstep::Backend* the_backend = nullptr;
}

const lockstep::Backend& lockstep::test::backend() { return *the_backend; }

lockstep::Backend lockstep::test::fresh_backend(const KernelOptions& options) {
  if (!on_gpu()) return make_cpu_backend(3, options);
  return cuda::make_backend(0, options,
                            [](const std::string& notice) { std::cout << notice << '\n'; });
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const lockstep::Backend backend = lockstep::test::fresh_backend();
  the_backend = &backend;
  const int status = RUN_ALL_TESTS();
  the_backend = nullptr;
  return status;
}
