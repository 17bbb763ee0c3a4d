#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "core/index.hpp"
#include "core/tensor_view.hpp"
#include "lockstep/detail.hpp"

namespace lockstep {

class Device;
class PhaseClock;

/// Base of the abstract classes: held by reference or pointer, never copied.
class Interface {
 public:
  Interface() = default;
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;
};

using detail::Buffer;

/// Owns memory whose address never changes. Its contents start undefined.
class detail::Buffer {
 public:
  using Release = std::function<void(void*)>;

  Buffer() = default;
  Buffer(void* data, Index bytes, Release release, const Device* gpu = nullptr)
      : data_(data, std::move(release)), bytes_(bytes), gpu_(gpu) {}

  void* data() const { return data_.get(); }
  Index bytes() const { return data_ ? bytes_ : 0; }
  TensorView view(DType dtype) const { return flat_view(data(), dtype, bytes() / size_of(dtype)); }

  /// The device in whose streams' order it is used, unless it is host memory. Only for comparing.
  const Device* gpu() const { return gpu_; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data());
  }

 private:
  std::unique_ptr<void, Release> data_;
  Index bytes_ = 0;
  const Device* gpu_ = nullptr;
};

/// A point in a stream's work. One that was never recorded counts as reached.
class Event : public Interface {
 public:
  /// Blocks the host until the point last recorded is reached.
  virtual void synchronize() const = 0;
};

/// Work that runs in the order given, perhaps long after the call that gave it has returned.
/// Memory must outlive the work that uses it, and only events order one stream after another.
class Stream : public Interface {
 public:
  /// Either side may be device or host memory.
  virtual void copy(void* to, const void* from, Index bytes) = 0;
  virtual void zero(void* to, Index bytes) = 0;
  virtual void record(Event& event) = 0;
  /// Holds later work back until the point that `event` marks now is reached.
  virtual void wait(const Event& event) = 0;
  /// Blocks the host until all work is done, and throws if any of it failed.
  virtual void synchronize() = 0;

  /// Whether its work is being recorded into a graph, and not run.
  virtual bool is_capturing() const { return false; }

  /// For destructors: as synchronize(), but a failure is left for another call to report.
  virtual void drain() noexcept = 0;

  /// A copy that is complete on return.
  void copy_now(void* to, const void* from, Index bytes) {
    copy(to, from, bytes);
    synchronize();
  }
};

/// Waits for a stream when it goes out of scope. Declared after the memory that the stream's work
/// uses, it keeps that memory alive for long enough, even when an exception unwinds.
class StreamGuard {
 public:
  explicit StreamGuard(Stream& stream) : stream_(stream) {}
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard() { stream_.drain(); }

 private:
  Stream& stream_;
};

/// Measures a stretch of a stream's work, by the device's own clock.
class Timer : public Interface {
 public:
  virtual void start(Stream& stream) = 0;
  virtual void stop(Stream& stream) = 0;
  /// Blocks the host until the stream has reached the stop.
  virtual void await() const = 0;
  /// Once it has.
  virtual double seconds() const = 0;
};

/// Where one rank computes.
class Device : public Interface {
 public:
  virtual std::string name() const = 0;
  /// Its number among the GPUs, or nothing for the CPU.
  virtual std::optional<int> ordinal() const { return std::nullopt; }
  /// Where `address` lies, such as "host memory", if kernels here cannot use it; or else empty.
  virtual std::string foreign_home_of(const void* address) const = 0;

  /// Without waiting: throws if work that was queued is known to have failed.
  virtual void throw_if_failed() const {}

  /// What allocate() could still get, if the device has memory apart from the host's.
  virtual std::optional<Index> free_memory() const = 0;
  /// What to tell a user whose allocation fails, such as the option to lower.
  void set_memory_cure(std::string cure) { memory_cure_ = std::move(cure); }
  const std::string& memory_cure() const { return memory_cure_; }

  virtual Buffer allocate(Index bytes) = 0;
  /// Host memory that streams can copy to and from without blocking.
  virtual Buffer allocate_pinned(Index bytes) = 0;

  /// The stream for the bulk of the computation.
  virtual Stream& main_stream() = 0;
  /// A stream whose work runs beside the main one's.
  virtual std::unique_ptr<Stream> create_stream() = 0;
  virtual std::unique_ptr<Event> create_event() = 0;
  virtual std::unique_ptr<Timer> create_timer() = 0;

  /// For DeviceScope. The one returns what the other takes.
  virtual int make_current() const { return 0; }
  virtual void restore_current(int /*before*/) const noexcept {}

  // For Phase.
  PhaseClock* clock() const { return clock_; }
  void set_clock(PhaseClock* clock) { clock_ = clock; }
  virtual void begin_range(const char* /*name*/) noexcept {}
  virtual void end_range() noexcept {}

 private:
  std::string memory_cure_;
  PhaseClock* clock_ = nullptr;
};

/// Makes a device the calling thread's during its life, whichever GPU the caller had chosen.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device) : device_(device), before_(device.make_current()) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.restore_current(before_); }

 private:
  const Device& device_;
  int before_;
};

}  // namespace lockstep
