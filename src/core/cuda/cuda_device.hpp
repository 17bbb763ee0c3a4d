#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/cuda/status.hpp"
#include "core/device.hpp"

namespace lockstep::cuda {

class CudaDevice final : public Device {
 public:
  /// Makes that GPU the calling thread's.
  explicit CudaDevice(int ordinal);

  std::string name() const override { return name_; }
  std::optional<int> ordinal() const override { return ordinal_; }
  std::string foreign_home_of(const void* address) const override;
  std::optional<Index> free_memory() const override;
  Buffer allocate(Index bytes) override;
  Buffer allocate_pinned(Index bytes) override;
  Stream& main_stream() override { return *main_stream_; }
  std::unique_ptr<Stream> create_stream() override;
  std::unique_ptr<Event> create_event() override;
  std::unique_ptr<Timer> create_timer() override;
  int make_current() const override;
  void restore_current(int before) const noexcept override;
  void begin_range(const char* name) noexcept override;
  void end_range() noexcept override;

  /// An aborted collective lets its stream go on, with wrong data. So whoever aborts one calls this
  /// first, from any thread, and then no wait for the device succeeds. The first cause stays.
  void fail(const std::string& cause);
  bool has_failed() const { return failed_; }
  /// Once it has.
  const std::string& failure() const { return cause_; }
  void throw_if_failed() const override;

 private:
  int ordinal_;
  std::string name_;
  std::mutex failing_;
  std::string cause_;
  std::atomic<bool> failed_ = false;
  std::unique_ptr<Stream> main_stream_;
};

class CudaStream final : public Stream {
 public:
  /// cuBLASLt's bits repeat only if each stream has a workspace of its own, as large as this.
  static constexpr Index kWorkspaceBytes = Index{32} << 20;

  /// The GPU schedules the blocks of an `urgent` stream ahead of others.
  CudaStream(CudaDevice& device, bool urgent);

  static CudaStream& of(Stream& stream) { return dynamic_cast<CudaStream&>(stream); }
  cudaStream_t handle() const { return handle_; }
  /// Goes on in a stream that it does not own. Throws DeviceError if that is another GPU's.
  void adopt(cudaStream_t stream);

  void copy(void* to, const void* from, Index bytes) override;
  void zero(void* to, Index bytes) override;
  void record(Event& event) override;
  void wait(const Event& event) override;
  void synchronize() override;
  bool is_capturing() const override;
  void drain() noexcept override;

  /// Memory for one operation, which the next one on this stream takes over. It grows on demand, so
  /// only the first step allocates.
  template <class T>
  T* scratch(Index count) {
    return static_cast<T*>(scratch_bytes(bytes_of<T>(count)));
  }
  void* workspace();

 private:
  void* scratch_bytes(Index bytes);

  CudaDevice& device_;
  Owned<cudaStream_t, cudaStreamDestroy> own_;
  cudaStream_t handle_ = nullptr;
  /// The last is the largest. A captured graph may still point into the others.
  std::vector<Buffer> scratch_;
  Buffer workspace_;
};

}  // namespace lockstep::cuda
