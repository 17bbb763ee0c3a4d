// The one file that sees CUB, which the emulation cannot compile and so stands in for.

#include <bit>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/cuda/radix_sort.hpp"

namespace lockstep::cuda {
namespace {

/// With no workspace, it only sets `workspace_bytes`.
void sort_pairs(const RadixSort& sort, void* workspace, std::size_t& workspace_bytes,
                cudaStream_t stream) {
  const auto key_bits =
      static_cast<int>(std::bit_width(static_cast<std::uint64_t>(sort.key_limit)));
  // As unsigned keys, whose low bits alone give their order.
  check(cub::DeviceRadixSort::SortPairs(
            workspace, workspace_bytes, reinterpret_cast<const std::uint32_t*>(sort.keys),
            reinterpret_cast<std::uint32_t*>(sort.sorted_keys), sort.values, sort.sorted_values,
            sort.count, 0, key_bits, stream),
        "sorting tokens");
}

}  // namespace

Index radix_sort_workspace_bytes(const RadixSort& sort) {
  std::size_t bytes = 0;
  sort_pairs(sort, nullptr, bytes, nullptr);
  return static_cast<Index>(bytes);
}

void radix_sort(const RadixSort& sort, void* workspace, Index workspace_bytes, CudaStream& stream) {
  auto bytes = static_cast<std::size_t>(workspace_bytes);
  sort_pairs(sort, workspace, bytes, stream.handle());
}

}  // namespace lockstep::cuda
