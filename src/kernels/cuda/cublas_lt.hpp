#pragma once

#include <array>
#include <memory>
#include <string>

#include "core/cuda/cuda_device.hpp"
#include "kernels/model_ops.hpp"

namespace lockstep::cuda {

/// Repeats a matmul over matrices that lie one after the other in a, in b and in c.
struct Repeats {
  Index count = 1;
  /// Multiplies each matmul.
  float scale = 1;
  /// For parts of larger matrices: the elements from one a, b and c to the next.
  std::array<Index, 3> strides{};
};

/// Row-major matmuls through cuBLASLt, accumulated in fp32. The algorithm for each kind of matmul
/// is its heuristic's first choice, made once: choosing by timing would change bits between runs.
class CublasLt {
 public:
  explicit CublasLt(bool tf32);
  CublasLt(const CublasLt&) = delete;
  CublasLt& operator=(const CublasLt&) = delete;
  ~CublasLt();

  /// False, with nothing queued, if cuBLASLt has no kernel for these types and this epilogue, or
  /// only one for an older GPU than it has without the epilogue.
  bool try_multiply(const MatmulArgs& args, CudaStream& stream, Repeats repeats = {});
  /// Throws instead.
  void multiply(const MatmulArgs& args, CudaStream& stream, Repeats repeats = {});

  /// "cuBLASLt 13.1.0"
  static std::string version();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::cuda
