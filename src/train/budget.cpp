#include "train/budget.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"

namespace lockstep {

Index StepSpan::of(Index all) const {
  return share ? std::llround(*share * static_cast<double>(all)) : steps;
}

Index Budget::steps_for(Index global_batch, Index seq_len, Index sequences_per_epoch) const {
  require(int{steps.has_value()} + int{tokens.has_value()} + int{epochs.has_value()} <= 1,
          "give only one of --steps, --tokens and --epochs");
  if (!tokens && !epochs) {
    const Index count = steps.value_or(kUsualSteps);
    require(count >= 1, "--steps must be at least 1, not {}", count);
    require(count <= kMostSteps, "--steps must be at most {}, not {}", kMostSteps, count);
    return count;
  }
  require(tokens.value_or(1) > 0, "--tokens must be positive, not {}", tokens.value_or(0));
  require(epochs.value_or(1) > 0, "--epochs must be positive, not {}", epochs.value_or(0));
  // So that 0.1 epochs of 30 sequences are 3, which in binary is a little more.
  constexpr double kShortOfRounding = 1 - 0x1p-50;
  const double wanted =
      tokens ? static_cast<double>(*tokens) / static_cast<double>(seq_len)
             : epochs.value_or(0) * static_cast<double>(sequences_per_epoch) * kShortOfRounding;
  const auto done = static_cast<double>(ceil_div(tokens ? spent.tokens : spent.position, seq_len));
  const double count = static_cast<double>(spent.steps) +
                       std::ceil((wanted - done) / static_cast<double>(global_batch));
  require(count <= kMostSteps, "{} comes to more than {} steps", tokens ? "--tokens" : "--epochs",
          kMostSteps);
  return static_cast<Index>(std::max(count, 1.0));
}

}  // namespace lockstep
