#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/types.hpp"

namespace lockstep {

/// What a library or an instruction can do faster than a plain twin, which works everywhere.
enum class FastPath : std::uint8_t {
  bias,
  gelu,
  gelu_gradient,
  bias_gradient,
  attention,
  native_bf16,
};

/// As users name them, in the order above.
inline constexpr std::array<std::string_view, 6> kFastPathNames{
    "bias-epilogue",      "gelu-epilogue",   "gelu-grad-epilogue",
    "bias-grad-epilogue", "fused-attention", "native-bf16"};

constexpr std::string_view name_of(FastPath path) {
  return kFastPathNames.at(static_cast<std::size_t>(path));
}

/// Throws OptionError for a name that is none of these.
std::set<FastPath> fast_paths_named(std::span<const std::string> names);

/// What a user may choose about a back end's kernels.
struct KernelOptions {
  /// Lets a GPU round the operands of fp32 matmuls to TF32.
  bool tf32 = false;
  /// Otherwise cuDNN's backward adds in any order, and needs no workspace for the scores.
  bool deterministic_attention = true;
  std::set<FastPath> disabled{};
};

struct FastPathStatus {
  FastPath path;
  /// "on"; "off: " and why; or "partly: " and the first shape that took the plain path.
  std::string state;
};

/// Which fast paths a back end takes, in each dtype.
class FastPathTable {
 public:
  bool is_on(FastPath path, DType dtype) const;
  void turn_on(FastPath path, DType dtype) { entries_[{dtype, path}] = {true, "on"}; }
  void turn_off(FastPath path, DType dtype, const std::string& why) {
    entries_[{dtype, path}] = {false, "off: " + why};
  }

  /// Whether it is on, and has not yet had to leave a shape to the plain path.
  bool is_always_taken(FastPath path, DType dtype) const;
  void note_plain_shape(FastPath path, DType dtype, const std::string& shape) {
    entries_[{dtype, path}].state = "partly: the library has no fast kernel for " + shape;
  }

  /// Of those that have been turned on or off.
  std::vector<FastPathStatus> statuses(DType dtype) const;

 private:
  struct Entry {
    bool is_on = false;
    std::string state;
  };

  std::map<std::pair<DType, FastPath>, Entry> entries_;
};

}  // namespace lockstep
