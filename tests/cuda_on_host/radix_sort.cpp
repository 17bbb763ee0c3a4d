// Stands in for CUB, which the host's compiler cannot take.

#include "kernels/cuda/radix_sort.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <ranges>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/streams.hpp"

namespace lockstep::cuda {

Index radix_sort_workspace_bytes(const RadixSort& sort) { return 12 * sort.count + 1; }

void radix_sort(const RadixSort& sort, void* workspace, Index workspace_bytes, CudaStream& stream) {
  if (workspace_bytes < radix_sort_workspace_bytes(sort) ||
      !emulation::holds(emulation::Space::device, workspace, workspace_bytes))
    emulation::die("the workspace of a sort is too small");
  ++emulation::counts().sorts;
  if (emulation::execution == emulation::Execution::nothing) return;
  emulation::enqueue(stream.handle(), [=] {
    emulation::map_all();
    std::memset(workspace, 0xff, workspace_bytes);
    std::multimap<Token, Index> pairs;  // It keeps equal keys in order, as a radix sort does.
    for (Index i = 0; i < sort.count; ++i) {
      if (sort.keys[i] < 0 || sort.keys[i] >= sort.key_limit)
        emulation::die("a key of a sort is out of its range");
      pairs.emplace(sort.keys[i], sort.values[i]);
    }
    std::ranges::copy(std::views::keys(pairs), sort.sorted_keys);
    std::ranges::copy(std::views::values(pairs), sort.sorted_values);
  });
}

}  // namespace lockstep::cuda
