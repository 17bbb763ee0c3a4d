#include "core/cuda/cuda_device.hpp"

#include <cuda.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>

#include "core/cuda/shared_library.hpp"
#include "core/error.hpp"
#include "core/host.hpp"

namespace lockstep::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  CudaEvent(const CudaDevice& device, unsigned flags) : device_(device) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, flags), "creating an event");
    handle_.reset(event);
  }

  cudaEvent_t handle() const { return handle_.get(); }

  void synchronize() const override {
    check(cudaEventSynchronize(handle()), "waiting for an event");
    device_.throw_if_failed();
  }

 private:
  const CudaDevice& device_;
  Owned<cudaEvent_t, cudaEventDestroy> handle_;
};

class CudaTimer final : public Timer {
 public:
  explicit CudaTimer(const CudaDevice& device)
      : started_(device, cudaEventDefault), stopped_(device, cudaEventDefault) {}

  void start(Stream& stream) override { stream.record(started_); }
  void stop(Stream& stream) override { stream.record(stopped_); }

  void await() const override { stopped_.synchronize(); }

  double seconds() const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, started_.handle(), stopped_.handle()),
          "reading a timer");
    return 1e-3 * milliseconds;
  }

 private:
  CudaEvent started_;
  CudaEvent stopped_;
};

bool is_being_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "asking about a capture");
  return status != cudaStreamCaptureStatusNone;
}

/// The runtime cannot tell: it says that a new thread is on GPU 0.
bool has_this_thread_a_gpu() {
  struct Driver {
    SharedLibrary library{"libcuda.so.1", LOCKSTEP_CUDA_LIBRARY_DIR, "cuCtxGetCurrent"};
    LOCKSTEP_IMPORT(cuCtxGetCurrent);
  };
  static const Driver driver;
  CUcontext context = nullptr;
  if (const CUresult status = driver.cuCtxGetCurrent(&context); status != CUDA_SUCCESS)
    throw Error(fmt::format("CUDA failed in choosing the GPU: error {}", static_cast<int>(status)));
  return context != nullptr;
}

}  // namespace

void check(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  throw Error(fmt::format("CUDA failed in {}: {}", operation, cudaGetErrorString(status)));
}

CudaDevice::CudaDevice(int ordinal) : ordinal_(ordinal) {
  check(cudaSetDevice(ordinal), "choosing the GPU");
  // A host that spins while it waits would starve NCCL's threads, where they share its core.
  unsigned flags = 0;
  check(cudaGetDeviceFlags(&flags), "choosing the GPU");
  flags &= ~unsigned{cudaDeviceMapHost};  // It is always reported, and is not for setting.
  if ((flags & cudaDeviceScheduleMask) == cudaDeviceScheduleAuto)
    check(cudaSetDeviceFlags(flags | cudaDeviceScheduleYield), "choosing the GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describing the GPU");
  name_ =
      fmt::format("{} at {:02x}:{:02x}, sm_{}{}, {}", static_cast<const char*>(properties.name),
                  properties.pciBusID, properties.pciDeviceID, properties.major, properties.minor,
                  format_bytes(static_cast<Index>(properties.totalGlobalMem)));
  main_stream_ = std::make_unique<CudaStream>(*this, false);
}

std::string CudaDevice::foreign_home_of(const void* address) const {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "looking up an address");
  if (attributes.type == cudaMemoryTypeManaged) return {};
  if (attributes.type != cudaMemoryTypeDevice) return "host memory";
  return attributes.device == ordinal_ ? ""
                                       : fmt::format("the memory of GPU {}", attributes.device);
}

int CudaDevice::make_current() const {
  if (!has_this_thread_a_gpu()) {
    // It stays on this one, since going back to GPU 0 would take memory for a context there.
    check(cudaSetDevice(ordinal_), "choosing the GPU");
    return ordinal_;
  }
  int before = 0;
  check(cudaGetDevice(&before), "choosing the GPU");
  if (before != ordinal_) check(cudaSetDevice(ordinal_), "choosing the GPU");
  return before;
}

void CudaDevice::restore_current(int before) const noexcept {
  if (before != ordinal_) static_cast<void>(cudaSetDevice(before));
}

std::optional<Index> CudaDevice::free_memory() const {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measuring free memory");
  return static_cast<Index>(free);
}

Buffer CudaDevice::allocate(Index bytes) {
  if (bytes == 0) return {};
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());  // Or other code would take this error for its own.
    throw Error(fmt::format("out of GPU memory: {} more is needed, and {} is free{}{}",
                            format_bytes(bytes), format_bytes(free_memory().value_or(0)),
                            memory_cure().empty() ? "" : "; ", memory_cure()));
  }
  check(status, "allocating memory");
  return {data, bytes, Destroyer<cudaFree>(), this};
}

Buffer CudaDevice::allocate_pinned(Index bytes) {
  if (bytes == 0) return {};
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "allocating pinned memory");
  return {data, bytes, Destroyer<cudaFreeHost>()};
}

std::unique_ptr<Stream> CudaDevice::create_stream() {
  // Side streams carry collectives, and while one of those waits for its turn, all ranks wait.
  return std::make_unique<CudaStream>(*this, true);
}

std::unique_ptr<Event> CudaDevice::create_event() {
  return std::make_unique<CudaEvent>(*this, cudaEventDisableTiming);
}

std::unique_ptr<Timer> CudaDevice::create_timer() { return std::make_unique<CudaTimer>(*this); }

void CudaDevice::begin_range(const char* name) noexcept { nvtxRangePushA(name); }
void CudaDevice::end_range() noexcept { nvtxRangePop(); }

void CudaDevice::fail(const std::string& cause) {
  const std::scoped_lock lock(failing_);
  if (failed_) return;
  cause_ = cause;
  failed_ = true;
}

void CudaDevice::throw_if_failed() const {
  if (failed_) throw Error(cause_);
}

CudaStream::CudaStream(CudaDevice& device, bool urgent) : device_(device) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "creating a stream");
  check(cudaStreamCreateWithPriority(&handle_, cudaStreamNonBlocking, urgent ? highest : lowest),
        "creating a stream");
  own_.reset(handle_);
}

void CudaStream::adopt(cudaStream_t stream) {
  if (stream == handle_) return;
  require<UsageError>(!is_capturing() && !is_being_captured(stream),
                      "the stream cannot change during a capture; call use_stream() before it");
  // An event can be recorded only on a stream of its own GPU.
  CudaEvent event(device_, cudaEventDisableTiming);
  const cudaError_t status = cudaEventRecord(event.handle(), stream);
  if (status == cudaErrorInvalidResourceHandle) {
    static_cast<void>(cudaGetLastError());
    reject<DeviceError>("the stream does not belong to GPU {}", device_.ordinal().value_or(0));
  }
  check(status, "recording an event");
  // Otherwise work on the new stream could reuse memory that the old one's kernels still read.
  record(event);
  handle_ = stream;
  wait(event);
}

void CudaStream::copy(void* to, const void* from, Index bytes) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle()), "a copy");
}

void CudaStream::zero(void* to, Index bytes) {
  if (bytes > 0) check(cudaMemsetAsync(to, 0, bytes, handle()), "clearing memory");
}

void CudaStream::record(Event& event) {
  check(cudaEventRecord(dynamic_cast<CudaEvent&>(event).handle(), handle()), "recording an event");
}

void CudaStream::wait(const Event& event) {
  check(cudaStreamWaitEvent(handle(), dynamic_cast<const CudaEvent&>(event).handle(), 0),
        "ordering two streams");
}

void CudaStream::synchronize() {
  check(cudaStreamSynchronize(handle()), "waiting for a stream");
  device_.throw_if_failed();
}

bool CudaStream::is_capturing() const { return is_being_captured(handle()); }

void CudaStream::drain() noexcept { static_cast<void>(cudaStreamSynchronize(handle())); }

void* CudaStream::scratch_bytes(Index bytes) {
  if (scratch_.empty() || scratch_.back().bytes() < bytes) {
    // It grows by half at least, so that the outgrown ones together stay under twice the last.
    const Index least = scratch_.empty() ? Index{64} << 10 : scratch_.back().bytes() * 3 / 2;
    scratch_.push_back(device_.allocate(std::max(bytes, least)));
  }
  return scratch_.back().data();
}

void* CudaStream::workspace() {
  if (workspace_.bytes() == 0) workspace_ = device_.allocate(kWorkspaceBytes);
  return workspace_.data();
}

}  // namespace lockstep::cuda
