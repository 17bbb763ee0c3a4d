#pragma once

#include <memory>
#include <string>

#include "core/device.hpp"

namespace lockstep {

/// How far past an aligned address the nth large array should start. Arrays that lie a power of two
/// apart evict each other from the first-level cache, which can halve the speed of the update.
constexpr Index stagger_of(Index n) { return n % 16 * (4096 + 1280); }

/// Aligned host memory, on huge pages if it is large enough to gain from them.
Buffer allocate_host_memory(Index bytes);

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads);

  std::string name() const override;
  std::string foreign_home_of(const void* address) const override;
  std::optional<Index> free_memory() const override { return std::nullopt; }
  Buffer allocate(Index bytes) override { return allocate_host_memory(bytes); }
  Buffer allocate_pinned(Index bytes) override { return allocate_host_memory(bytes); }
  Stream& main_stream() override { return *main_stream_; }
  std::unique_ptr<Stream> create_stream() override;
  std::unique_ptr<Event> create_event() override;
  std::unique_ptr<Timer> create_timer() override;

 private:
  int threads_;
  std::unique_ptr<Stream> main_stream_;
};

}  // namespace lockstep
