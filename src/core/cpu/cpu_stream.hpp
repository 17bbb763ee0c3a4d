#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

#include "core/device.hpp"

namespace lockstep {

/// A closure stored in place, so that queueing work allocates nothing.
class CpuTask {
 public:
  CpuTask() = default;

  template <class F>
  explicit CpuTask(const F& work)
      : call_([](const void* stored) { (*static_cast<const F*>(stored))(); }) {
    static_assert(std::is_trivially_copyable_v<F>, "capture pointers and plain values only");
    static_assert(sizeof(F) <= kCapacity && alignof(F) <= alignof(std::max_align_t));
    new (storage_.data()) F(work);
  }

  void operator()() const { call_(storage_.data()); }

 private:
  static constexpr std::size_t kCapacity = 384;

  alignas(std::max_align_t) std::array<std::byte, kCapacity> storage_{};
  void (*call_)(const void*) = nullptr;
};

class CpuStream : public Stream {
 public:
  /// Queues `work`, which captures by value: the caller's frame may be gone when it runs.
  template <class F>
  static void launch(Stream& stream, const F& work) {
    dynamic_cast<CpuStream&>(stream).submit(CpuTask(work));
  }

  /// How many threads a kernel on this stream should use.
  static int threads_of(const Stream& stream) {
    return dynamic_cast<const CpuStream&>(stream).threads_;
  }

  void copy(void* to, const void* from, Index bytes) final;
  void zero(void* to, Index bytes) final;

 protected:
  explicit CpuStream(int threads) : threads_(threads) {}

 private:
  virtual void submit(const CpuTask& task) = 0;

  int threads_;
};

/// Runs each task at once on the calling thread, which is the cheapest legal schedule.
std::unique_ptr<Stream> make_inline_stream(int threads);

/// Runs tasks on a thread of its own. After one throws, the rest are dropped, and every wait on
/// the stream rethrows the error. It must outlive waits on the events that it recorded.
std::unique_ptr<Stream> make_worker_stream(int threads);

std::unique_ptr<Event> make_cpu_event();

}  // namespace lockstep
