// The runtime's devices, memory and copies.

#include <cuda.h>
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/streams.hpp"

namespace lockstep::emulation {
namespace {

thread_local std::optional<int> chosen_ordinal;
unsigned device_flags = cudaDeviceMapHost;

std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  for (const char digit : std::string(text_setting("CUDA_VISIBLE_DEVICES", "01234567"))) {
    if (digit >= '0' && digit <= '7') gpus.push_back(digit - '0');
  }
  return gpus;
}

bool is_ordinal(int ordinal) { return ordinal >= 0 && ordinal < std::ssize(visible_gpus()); }

cudaError_t allocate_in(Space space, void** data, std::size_t bytes) {
  if (is_any_capturing()) return cudaErrorStreamCaptureUnsupported;
  ++counts().allocations;
  *data = allocate(space, static_cast<Index>(bytes));
  return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t release_in(Space space, void* data) {
  if (wait_for_all_streams() != cudaSuccess) die("memory was freed during a capture");
  if (data != nullptr && !release(space, data)) die("memory was freed twice, or by the wrong call");
  return cudaSuccess;
}

/// Starts in an allocation and runs out of it.
bool overruns(const void* data, Index bytes) {
  return device_can_reach(data, 1) && !device_can_reach(data, bytes);
}

}  // namespace

Counts& counts() {
  static Counts instance;
  return instance;
}

Faults& faults() {
  static Faults instance;
  return instance;
}

void die(const std::string& cause) {
  fmt::print(stderr, "CUDA on the host: {}\n", cause);
  std::abort();
}

const char* text_setting(const char* variable, const char* fallback) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? text : fallback;
}

Index setting(const char* variable, Index fallback) {
  const char* text = text_setting(variable, nullptr);
  return text != nullptr ? std::stoll(text) : fallback;
}

int stream_order() {
  static const auto order = static_cast<int>(setting("LOCKSTEP_STREAM_ORDER", 0));
  return order;
}

int physical_gpu() { return visible_gpus().at(current_ordinal()); }
int current_ordinal() { return chosen_ordinal.value_or(0); }

}  // namespace lockstep::emulation

using namespace lockstep;
using namespace lockstep::emulation;

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers name these.

const char* cudaGetErrorString(cudaError_t error) {
  static thread_local std::string text;
  text = error == cudaErrorNoDevice ? "no CUDA-capable device is detected"
                                    : fmt::format("error {}", static_cast<int>(error));
  return text.c_str();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (visible_gpus().empty()) return cudaErrorNoDevice;
  *count = static_cast<int>(visible_gpus().size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_ordinal(device)) return cudaErrorInvalidDevice;
  chosen_ordinal = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_ordinal();
  return cudaSuccess;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = chosen_ordinal ? reinterpret_cast<CUcontext>(&chosen_ordinal) : nullptr;
  return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {};
  if (holds(Space::pinned, ptr, 1)) attributes->type = cudaMemoryTypeHost;
  if (holds(Space::device, ptr, 1)) attributes->type = cudaMemoryTypeDevice;
  attributes->device = ordinal_of(ptr);
  return cudaSuccess;
}

cudaError_t cudaSetDeviceFlags(unsigned flags) {
  // The header says that it is reported, and yet "not accepted".
  if ((flags & cudaDeviceMapHost) != 0) return cudaErrorInvalidValue;
  device_flags = flags | cudaDeviceMapHost;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceFlags(unsigned* flags) {
  *flags = device_flags;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!is_ordinal(device)) return cudaErrorInvalidDevice;
  *prop = {};
  const int gpu = visible_gpus()[device];
  fmt::format_to(&prop->name[0], "Emulated GPU");
  prop->uuid.bytes[0] = static_cast<char>(gpu);
  prop->pciBusID = gpu;
  prop->totalGlobalMem = total_bytes();
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attr*/, const void* /*func*/) {
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = free_bytes();
  *total = total_bytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  return allocate_in(Space::device, devPtr, size);
}
cudaError_t cudaMallocHost(void** ptr, std::size_t size) {
  return allocate_in(Space::pinned, ptr, size);
}
cudaError_t cudaFree(void* devPtr) { return release_in(Space::device, devPtr); }
cudaError_t cudaFreeHost(void* ptr) { return release_in(Space::pinned, ptr); }

cudaError_t cudaMemsetAsync(void* devPtr, int value, std::size_t count, cudaStream_t stream) {
  if (!device_can_reach(devPtr, static_cast<Index>(count))) return cudaErrorInvalidValue;
  ++counts().memsets;
  counts().memset_bytes += static_cast<Index>(count);
  if (execution == Execution::nothing) return cudaSuccess;
  return enqueue(stream, [=] {
    map(devPtr);
    std::memset(devPtr, value, count);
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto bytes = static_cast<Index>(count);
  if (kind != cudaMemcpyDefault || overruns(dst, bytes) || overruns(src, bytes))
    return cudaErrorInvalidValue;
  const bool from_pageable = !device_can_reach(src, bytes);
  const bool to_pageable = !device_can_reach(dst, bytes);
  if ((from_pageable || to_pageable) && is_any_capturing())
    return cudaErrorStreamCaptureUnsupported;

  // A copy from pageable memory only "might be synchronous", so here it is not.
  enqueue(stream, [=] {
    map(dst);
    map(src);
    std::memcpy(dst, src, count);
  });
  return to_pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
