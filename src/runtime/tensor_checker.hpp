#pragma once

#include <string>
#include <vector>

#include "lockstep/tensor.hpp"
#include "runtime/context_state.hpp"

namespace lockstep {

enum class Access : bool { read, write };

/// Stands between a caller's tensors and the kernels. While it lives, its context's GPU is current.
/// A `name` starts the message of an error.
class TensorChecker {
 public:
  explicit TensorChecker(const Context& context)
      : device_(internals_of(context).device()), scope_(device_) {}

  /// For fp32, bf16 or fp16 on the device. Throws TensorError or DeviceError.
  TensorView check(const Tensor& tensor, const std::string& name, Access access) const;
  /// The same, and remembers it for require_apart().
  TensorView admit(const Tensor& tensor, std::string name, Access access);
  /// Throws TensorError if one that is written overlaps any other.
  void require_apart();

 private:
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    Access access;
    std::size_t number;
    std::string name;
  };

  const Device& device_;
  DeviceScope scope_;
  std::vector<Extent> extents_;
};

/// Throws TensorError unless the shape's size is sane, and the type is fp32, bf16 or fp16.
void check_shape_and_dtype(const Shape& shape, DType dtype, const std::string& name);
/// For int32 in host memory, of which it returns a copy.
std::vector<Token> read_ids(const Tensor& ids, const std::string& name);

}  // namespace lockstep
