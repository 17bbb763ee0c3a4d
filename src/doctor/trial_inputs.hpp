#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "doctor/trial.hpp"
#include "kernels/backend.hpp"

// What the trials of several kernels need.

namespace lockstep::doctor {

/// What fp32 arithmetic adds to a result near 1, and to a sum of up to a thousand such terms.
inline constexpr double kNoise = 2e-6;
inline constexpr double kProductNoise = 2e-4;

inline Trial trial_on(const Backend& backend) {
  return {*backend.device, backend.device->main_stream()};
}

inline Values softmax(Values scores) {
  const double peak = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - peak);
  for (double& score : scores) score /= total;
  return scores;
}

/// By the definition in docs/models.md.
inline double dropout_factor(const DropoutMask& mask, Index row, Index col) {
  std::uint64_t mixed = mask.key + static_cast<std::uint64_t>(mask.first_row + row);
  mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
  auto noise = static_cast<std::uint32_t>((mixed ^ mixed >> 31) + col) * 0x85ebca6bU;
  noise = (noise ^ noise >> 15) * 0xc2b2ae35U;
  const double draw = (noise ^ noise >> 16) >> 8;
  return draw < std::floor(mask.rate * 0x1p24) ? 0 : 1 / (1 - double{mask.rate});
}

/// Documents of some lengths in turn; or with none, one in each sequence.
struct PackedRows {
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> starts;
  bool is_packed;

  PackedRows(Index rows, Index seq_len, const std::vector<Index>& lengths)
      : is_packed(!lengths.empty()) {
    for (std::int32_t row = 0; row < rows; ++row) {
      if (row % seq_len == 0 ||
          (is_packed && row - starts.back() == lengths[(starts.size() - 1) % lengths.size()]))
        starts.push_back(row);
      positions.push_back(row - starts.back());
    }
    starts.push_back(static_cast<std::int32_t>(rows));
  }

  Documents on(Trial& trial) const {
    if (!is_packed) return {};
    return {trial.array(positions), trial.array(starts), starts.data(), std::ssize(starts) - 1};
  }
};

}  // namespace lockstep::doctor
