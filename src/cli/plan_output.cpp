#include "cli/plan_output.hpp"

#include <algorithm>
#include <cmath>

#include "cli/console.hpp"
#include "core/host.hpp"
#include "io/json.hpp"

namespace lockstep {
namespace {

/// A time that is not known is NaN, which JSON has as null.
Prediction::Seconds seconds_of(const Prediction& row) {
  return row.seconds.value_or(Prediction::Seconds{NAN, NAN, NAN});
}

double hours_for(std::optional<Index> tokens, const Prediction& row) {
  if (!tokens) return NAN;
  return std::ceil(static_cast<double>(*tokens) / static_cast<double>(row.tokens)) *
         seconds_of(row).total() / 3600;
}

std::string advice_for(const Prediction& row) {
  if (row.fits == false) return "does not fit";
  std::string text = fmt::format("--zero {} --micro-batch {}", row.zero, row.micro_batch);
  if (row.shard_ranks > 0) text += fmt::format(" --shard-ranks {}", row.shard_ranks);
  if (row.recompute == Recompute::light) text += " --recompute-light";
  return row.recompute == Recompute::blocks ? text + " --recompute" : text;
}

std::string remarks_on(const std::vector<Prediction>& rows, bool has_choices) {
  std::string text;
  const auto any = [&](const auto& holds) { return std::ranges::any_of(rows, holds); };
  if (any([](const Prediction& row) { return !row.seconds; }))
    text +=
        "For times, give --gpu; or --machine from `lockstep doctor --json` on two ranks or more; "
        "or --tflops, --memory-gbs and --link-gbs.\n";
  if (any([](const Prediction& row) { return row.idle_ranks > 0; }))
    text +=
        "An idle rank has no micro-batch: raise --global-batch, lower --micro-batch, or take fewer "
        "ranks.\n";
  if (!has_choices && any([](const Prediction& row) { return row.fits == false; }))
    text += "Where it does not fit, try a higher --zero, --recompute, or a lower --seq-len.\n";
  constexpr double kLargestDevice = 192 * 0x1p30;
  if (any([](const Prediction& row) { return !row.fits && row.memory_bytes > kLargestDevice; }))
    text +=
        "Few devices have so much memory for a rank. With --gpu h100, plan chooses what fits.\n";
  return text;
}

}  // namespace

std::string PlanOutput::json() const {
  using Fields = nlohmann::ordered_json;
  Fields all = Fields::array();
  for (const Prediction& row : rows) {
    const Prediction::Seconds seconds = seconds_of(row);
    all.push_back({{"ranks", row.ranks},
                   {"global_batch", row.global_batch},
                   {"micro_batch", row.micro_batch},
                   {"zero", row.zero},
                   {"shard_ranks", row.shard_ranks},
                   {"recompute", row.recompute == Recompute::blocks},
                   {"recompute_light", row.recompute == Recompute::light},
                   {"fits", row.fits ? Fields(*row.fits) : Fields()},
                   {"idle_ranks", row.idle_ranks},
                   {"memory_bytes", std::llround(row.memory_bytes)},
                   {"state_bytes", std::llround(row.state_bytes)},
                   {"activation_bytes", std::llround(row.activation_bytes)},
                   {"bytes_sent", std::llround(row.bytes_sent)},
                   {"step_ms", 1e3 * seconds.total()},
                   {"compute_ms", 1e3 * seconds.compute},
                   {"communication_ms", 1e3 * seconds.communication},
                   {"update_ms", 1e3 * seconds.update},
                   {"tokens_per_s", static_cast<double>(row.tokens) / seconds.total()},
                   {"hours", hours_for(tokens, row)},
                   {"gpu_hours", hours_for(tokens, row) * row.ranks}});
  }
  return to_text(
      Fields{{"prediction", true}, {"dtype", name_of(dtype)}, {"seq_len", seq_len}, {"rows", all}},
      2);
}

std::string PlanOutput::table() const {
  std::string text =
      fmt::format("{:>6}{:>9}{:>12}{:>12}{:>13}{:>11}{:>11}{:>13}", "ranks", "batch", "memory",
                  "state", "activations", "step ms", "comm ms", "tokens/s");
  if (tokens) text += fmt::format("{:>9}{:>12}", "days", "GPU-hours");
  for (const Prediction& row : rows) {
    const Prediction::Seconds seconds = seconds_of(row);
    const auto timed = [&](double value, int decimals) {
      return row.seconds && row.fits != false ? fmt::format("{:.{}f}", value, decimals) : "-";
    };
    text += fmt::format("\n{:>6}{:>9}{:>12}{:>12}{:>13}{:>11}{:>11}{:>13}", row.ranks,
                        row.global_batch, format_bytes(row.memory_bytes),
                        format_bytes(row.state_bytes), format_bytes(row.activation_bytes),
                        timed(1e3 * seconds.total(), 1), timed(1e3 * seconds.communication, 1),
                        timed(static_cast<double>(row.tokens) / seconds.total(), 0));
    const double hours = hours_for(tokens, row);
    if (tokens)
      text += fmt::format("{:>9}{:>12}", timed(hours / 24, 1),
                          timed(hours * row.ranks, hours * row.ranks < 100 ? 1 : 0));
    if (has_choices || row.fits == false) text += "  " + advice_for(row);
    if (row.idle_ranks > 0) text += fmt::format("  ({} ranks idle)", with_commas(row.idle_ranks));
  }
  if (has_choices)
    text += fmt::format(
        "\nGive train a row's options, its batch as --global-batch, and --dtype {} --seq-len {}.",
        name_of(dtype), seq_len);
  return text + '\n' + remarks_on(rows, has_choices);
}

}  // namespace lockstep
