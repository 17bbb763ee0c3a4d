#pragma once

#include "core/cuda/cuda_device.hpp"
#include "kernels/model_ops.hpp"

namespace lockstep::cuda {

/// A stable sort of pairs in device memory, by keys from 0 to below `key_limit`.
struct RadixSort {
  const Token* keys = nullptr;
  const Index* values = nullptr;
  Token* sorted_keys = nullptr;
  Index* sorted_values = nullptr;
  Index count = 0;
  Index key_limit = 0;
};

/// It reads none of the pointers.
Index radix_sort_workspace_bytes(const RadixSort& sort);
void radix_sort(const RadixSort& sort, void* workspace, Index workspace_bytes, CudaStream& stream);

}  // namespace lockstep::cuda
