#include "train/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/error.hpp"

namespace lockstep {

Token draw_token(std::span<const float> logits, const Sampling& sampling, double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw Error("the model's logits are not finite");
  }
  std::vector<Token> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::sort(tokens, [&](Token a, Token b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  if (sampling.temperature == 0) return tokens.front();
  if (sampling.top_k > 0) tokens.resize(std::min(sampling.top_k, std::ssize(tokens)));

  std::vector<double> cumulative;
  double total = 0;
  for (const Token token : tokens) {
    total += std::exp((logits[token] - logits[tokens.front()]) / sampling.temperature);
    cumulative.push_back(total);
  }
  return tokens[std::ranges::lower_bound(cumulative, uniform * total) - cumulative.begin()];
}

}  // namespace lockstep
