#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace lockstep::cuda {

/// Throws, naming `operation`, unless `status` is success.
void check(cudaError_t status, const char* operation);

/// A destructor cannot throw. What makes these calls fail is a broken context, which stays broken
/// and is reported by the next checked call.
template <auto kDestroy>
struct Destroyer {
  template <class Handle>
  // NOLINTNEXTLINE(bugprone-exception-escape): a library that has made a handle is loaded
  void operator()(Handle handle) const noexcept {
    static_cast<void>(kDestroy(handle));
  }
};

/// Owns the handle of a C library.
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

}  // namespace lockstep::cuda
