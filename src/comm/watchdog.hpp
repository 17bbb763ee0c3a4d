#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <thread>

namespace lockstep {

inline constexpr double kDefaultTimeout = 600;

struct StallPolicy {
  /// Seconds.
  double timeout = kDefaultTimeout;
  /// Must end the process. If empty, the process just ends, with status 1.
  std::function<void(const std::string&)> on_stall{};
};

/// "gave up after 3 s of waiting for rank 2 in an all-gather, at step 7"
std::string describe_stall(double timeout, std::string_view late, std::string_view operation);

/// Covers a blocking call, which cannot be cancelled. If it lives for longer than the time-out, its
/// thread prints the cause and calls the handler.
class Watchdog {
 public:
  Watchdog(const StallPolicy& policy, const char* operation);

 private:
  std::jthread thread_;
};

}  // namespace lockstep
