// Every pair of features, beside one rank at stage 0.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/random.hpp"
#include "io/safetensors.hpp"
#include "program/program.hpp"

namespace lockstep::test {
namespace {

/// The first ones change what is computed, and the others only how.
enum Feature : std::uint8_t {
  kOptimizer,
  kMoments,
  kDtype,
  kLora,
  kPacking,
  kDropout,
  kStage,
  kReduction,
  kRecomputation,
  kResume,
  kFeatureCount
};

const std::vector<std::string>& values_of(std::size_t feature) {
  static const std::array<std::vector<std::string>, kFeatureCount> values{
      {{"--optimizer adamw", "--optimizer muon"},
       {"--moment-dtype fp32", "--moment-dtype bf16"},
       {"--dtype fp32", "--dtype bf16", "--dtype fp16 --loss-scale 256"},
       {"", "--lora-rank 4"},
       {"--packing stream", "--packing documents"},
       {"", "--dropout 0.1"},
       {"--zero 0", "--zero 1", "--zero 2", "--zero 3"},
       {"--reduce scatter", "--reduce allreduce", "--reduce ordered"},
       {"", "--recompute", "--recompute-light"},
       {"", "--stop-after 2"}}};
  return values.at(feature);
}

struct Combination {
  using Pair = std::array<std::size_t, 4>;

  std::array<std::size_t, kFeatureCount> choices{};

  static Combination drawn(const Random& random) {
    Combination combination;
    for (std::size_t feature = 0; feature < kFeatureCount; ++feature)
      combination.choices[feature] =
          random.bits(static_cast<Index>(feature)) % values_of(feature).size();
    return combination;
  }
  const std::string& value(std::size_t feature) const {
    return values_of(feature)[choices[feature]];
  }
  std::string options_before(Feature end) const {
    std::string options;
    for (std::size_t feature = 0; feature < end; ++feature) options += " " + value(feature);
    return options;
  }
  bool is_refused() const {
    return value(kReduction) == "--reduce allreduce" && choices[kStage] >= 2;
  }
  /// A refusal shows nothing of the other features.
  std::vector<Pair> pairs() const {
    if (is_refused()) return {{kStage, choices[kStage], kReduction, choices[kReduction]}};
    std::vector<Pair> all;
    for (std::size_t second = 0; second < kFeatureCount; ++second) {
      for (std::size_t first = 0; first < second; ++first)
        all.push_back({first, choices[first], second, choices[second]});
    }
    return all;
  }
};

/// Each is the best of some random ones. GoogleTest's --gtest_random_seed gives another set.
std::vector<Combination> covering_all_pairs() {
  constexpr Index kCandidates = 300;
  std::size_t pair_count = 0;
  for (std::size_t second = 0; second < kFeatureCount; ++second) {
    for (std::size_t first = 0; first < second; ++first)
      pair_count += values_of(first).size() * values_of(second).size();
  }
  const Random random(GTEST_FLAG_GET(random_seed));
  std::set<Combination::Pair> covered;
  const auto gain = [&](const Combination& combination) {
    return std::ranges::count_if(combination.pairs(),
                                 [&](const auto& pair) { return !covered.contains(pair); });
  };
  std::vector<Combination> chosen;
  for (Index draw = 0; covered.size() < pair_count;) {
    std::vector<Combination> candidates(kCandidates);
    std::ranges::generate(candidates, [&] { return Combination::drawn(random.fork(draw++)); });
    chosen.push_back(std::ranges::max(candidates, {}, gain));
    for (const Combination::Pair& pair : chosen.back().pairs()) covered.insert(pair);
  }
  return chosen;
}

/// The distance between two runs' weights, over that of the first from the start.
double gap_of_updates(const std::string& start, const std::string& run, const std::string& other) {
  const SafetensorsReader before(start + "/model.safetensors");
  const SafetensorsReader expected(run + "/model/model.safetensors");
  const SafetensorsReader actual(other + "/model/model.safetensors");
  double gap = 0;
  double update = 0;
  for (const auto& [name, entry] : before.entries()) {
    const std::array values{before.read(name), expected.read(name), actual.read(name)};
    for (std::size_t i = 0; i < values[0].size(); ++i) {
      update += std::pow(values[1][i] - values[0][i], 2);
      gap += std::pow(values[1][i] - values[2][i], 2);
    }
  }
  return std::sqrt(gap / update);
}

void expect_same_norms(const std::string& run, const std::string& other, double tolerance) {
  const std::vector<Json> expected = read_metrics(run);
  const std::vector<Json> actual = read_metrics(other);
  ASSERT_EQ(actual.size(), 4);
  for (std::size_t step = 0; step < actual.size(); ++step) {
    EXPECT_EQ(actual[step]["skipped"], false);
    for (const char* field : {"loss", "grad_norm"})
      EXPECT_NEAR(actual[step][field].get<double>() / expected.at(step)[field].get<double>(), 1,
                  tolerance);
  }
}

void expect_agreement(const Combination& combination, const std::string& model,
                      const std::string& data) {
  const TempFolder folder;
  const auto train = [&](int ranks, const char* out, const std::string& options) {
    return run_program(
        ranks,
        fmt::format("train --model {} --data {} --out {} --seq-len 16 --steps 4 --warmup 0 "
                    "--global-batch 5 --micro-batch 1 --clip 0.1 --resume {}",
                    shell_quoted(model), shell_quoted(data), shell_quoted(folder / out), options));
  };
  const Outcome outcome = train(3, "many", combination.options_before(kFeatureCount));
  ASSERT_EQ(outcome.status, combination.is_refused() ? 2 : 0) << outcome.err;
  if (combination.is_refused()) {
    EXPECT_THAT(outcome.err, testing::HasSubstr("--reduce allreduce"));
    return;
  }
  if (!combination.value(kResume).empty()) {
    ASSERT_EQ(train(2, "many", combination.options_before(kResume)).status, 0);
  }
  ASSERT_EQ(
      train(0, "one", combination.options_before(kStage) + " --zero 0 --reduce ordered").status, 0);

  if (combination.value(kReduction) == "--reduce ordered") {
    EXPECT_EQ(read_summary(folder / "many")["state_hash"],
              read_summary(folder / "one")["state_hash"]);
  }
  // Another order of the sum can change how a 16-bit number is rounded.
  const bool is_fp32 = combination.choices[kDtype] == 0 && combination.choices[kMoments] == 0;
  expect_same_norms(folder / "one", folder / "many", is_fp32 ? 1e-5 : 1e-2);
  EXPECT_LT(gap_of_updates(model, folder / "one", folder / "many"), is_fp32 ? 1e-3 : 3e-2);
}

TEST(FeaturePairs, AgreeWithOneRankAtStageZeroOrAreRefusedByName) {
  const TempFolder inputs;
  // Into one file.
  ASSERT_EQ(
      run_program(0, fmt::format("export {} --out {}", shell_quoted(fixture("parity/llama/start")),
                                 shell_quoted(inputs / "model")))
          .status,
      0);
  const std::string text = read_file(fixture("parity/text.txt"));
  for (std::size_t i = 0; i < 40; ++i)
    inputs.write(fmt::format("data/{:02}.txt", i), text.substr(13 * i, 4 + i * 7 % 23));
  for (const Combination& combination : covering_all_pairs()) {
    SCOPED_TRACE(combination.options_before(kFeatureCount));
    expect_agreement(combination, inputs / "model", inputs / "data");
  }
}

}  // namespace
}  // namespace lockstep::test
