#include <algorithm>
#include <cmath>

#include "cli/commands.hpp"
#include "cli/study_options.hpp"
#include "core/host.hpp"
#include "io/input_file.hpp"
#include "io/new_file.hpp"
#include "study/rank_sweep.hpp"
#include "train/run_folder.hpp"

namespace lockstep {
namespace {

struct ScaleSettings {
  std::vector<Index> ranks{1, 2};
  std::vector<std::string> modes{"strong"};
  std::vector<std::string> reductions{"scatter"};
  std::vector<std::string> zero_stages{"1"};
  Index global_batch = TrainSettings().global_batch;
  Index steps = 22;
  Launcher launcher;
  std::string out;
  std::vector<std::string> for_train;
};

void add_scale_options(CommandLine& options, ScaleSettings& s) {
  options.add_path("--out", s.out, "A new folder for scale.csv, scale.json and each run's logs");
  options.add("--ranks", s.ranks, "Rank counts");
  options.add_words("--mode", s.modes, {"strong", "weak"},
                    "A fixed batch, or one that grows with the ranks");
  options.add_words("--reduce", s.reductions, {"scatter", "allreduce", "ordered"}, "Reductions");
  options.add_words("--zero", s.zero_stages, {"0", "1", "2", "3"}, "ZeRO stages");
  options.add("--global-batch", s.global_batch, "Sequences per step; in a weak sweep, per rank");
  options.add_count("--steps", s.steps, "Of each run. The first two are not timed");
  add_launcher_options(options, s.launcher);
  options.make_required("--out");
  options.pass_on_others(s.for_train);
}

void add_series(std::vector<RankSweepRow>& rows, RankSweepRow row, const ScaleSettings& settings) {
  for (const Index ranks : settings.ranks) {
    row.ranks = ranks;
    row.global_batch = settings.global_batch * (row.mode == "weak" ? ranks : 1);
    row.run = fmt::format("{}-{}-zero{}-{}", row.mode, row.reduce, row.zero, ranks);
    if (std::ranges::count(rows, row.run, &RankSweepRow::run) == 0) rows.push_back(row);
  }
}

std::vector<RankSweepRow> rows_to_run(ScaleSettings settings) {
  constexpr Index kMost = Index{1} << 24;
  std::ranges::sort(settings.ranks);
  require(settings.ranks.front() > 0 && settings.ranks.back() <= kMost,
          "--ranks must be from 1 to 2^24");
  require(settings.global_batch > 0 && settings.global_batch <= kMost,
          "--global-batch must be from 1 to 2^24");
  std::vector<RankSweepRow> rows;
  for (const std::string& mode : settings.modes) {
    for (const std::string& reduce : settings.reductions) {
      for (const std::string& zero : settings.zero_stages) {
        add_series(rows, {mode, reduce, std::stoi(zero)}, settings);
      }
    }
  }
  return rows;
}

std::vector<std::string> train_arguments(const ScaleSettings& settings, const RankSweepRow& row,
                                         const std::string& folder) {
  std::vector<std::string> words;
  const auto add = [&](const auto&... more) { (words.push_back(fmt::format("{}", more)), ...); };
  // With a share of the cores, fewer ranks would have more threads each, and nothing would scale.
  add("--threads", 1, "--share-gpu", "--val-fraction", 0, "--checkpoint-every", 0);
  // An ordered run's own default follows the global batch, and would change each rank's work.
  if (row.mode == "weak" && row.reduce == "ordered")
    add("--micro-batch", ceil_div(settings.global_batch, 8));
  for (const std::string& word : settings.for_train) {
    if (word != "--") add(word);
  }
  add("--steps", settings.steps, "--global-batch", row.global_batch, "--reduce", row.reduce,
      "--zero", row.zero, "--out=" + folder);
  return words;
}

/// Returns whether it has failed in a way that every other row would too.
bool run_row(const ScaleSettings& settings, RankSweepRow& row, const std::filesystem::path& log) {
  const std::filesystem::path folder = std::filesystem::path(settings.out) / row.run;
  const RunOutcome outcome =
      settings.launcher.train(row.ranks, train_arguments(settings, row, folder), log);
  row.error = outcome.error;
  if (!row.error.empty()) return outcome.is_bad_input;
  try {
    row.take_figures(RunLog(folder));
    remove_path(RunFolder::model_folder(folder));  // The hash stands for it.
  } catch (const std::exception& error) {
    row.error = error.what();
  }
  return false;
}

void show_row(const Console& console, const RankSweep& sweep, const RankSweepRow& row) {
  const std::string text =
      fmt::format("{:<26}{:>6}{:>7}", row.series(), row.ranks, row.global_batch);
  if (!row.error.empty()) return console.line(text + "  failed: " + row.error);
  const std::optional<double> efficiency = sweep.efficiency_of(row);
  console.line(text + fmt::format("{:>10.1f}{:>12}{:>12}{:>12}  {:.8}{}", row.step_ms,
                                  with_commas(std::llround(row.tokens_per_s)),
                                  efficiency ? fmt::format("{:.0f}%", 100 * *efficiency) : "-",
                                  format_bytes(row.peak_rss_bytes), row.state_hash,
                                  row.caveat().empty() ? "" : "  " + row.caveat()));
}

}  // namespace

void run_scale(const LoneInvocation& call) {
  ScaleSettings settings;
  bool json = false;
  CommandLine options("scale",
                      "Time `lockstep train` at several rank counts. Other options, such as --data "
                      "and --model, go to it");
  options.add_flag("--json", json, "Print scale.json, and nothing else, on stdout");
  add_scale_options(options, settings);
  if (!call.parse(options)) return;
  if (json) call.console.reserve_stdout();

  const std::filesystem::path out = settings.out;
  std::error_code unreadable;
  Launcher::require_no_launcher("scale");
  require(!out.empty() && (!is_there(out) || std::filesystem::is_empty(out, unreadable)),
          "--out: choose a new or empty folder, and not '{}'", settings.out);
  const std::vector<RankSweepRow> wanted = rows_to_run(settings);
  const bool is_new = !is_there(out);
  for_option("--out", [&] { make_folder(out); });

  call.console.line(fmt::format("{:<26}{:>6}{:>7}{:>10}{:>12}{:>12}{:>12}  {}", "series", "ranks",
                                "batch", "step ms", "tokens/s", "efficiency", "host memory",
                                "state hash"));
  RankSweep sweep;
  for (RankSweepRow row : wanted) {
    const std::filesystem::path log = out / (row.run + ".log");
    if (run_row(settings, row, log) && sweep.rows.empty()) {
      remove_path(log);
      if (is_new) std::filesystem::remove(out, unreadable);
      throw InputError(row.error);
    }
    sweep.rows.push_back(row);
    show_row(call.console, sweep, row);
    replace_file(out / kScaleFile, sweep.json());
    replace_file(out / "scale.csv", sweep.csv());
  }
  if (json) call.console.result(sweep.json());
  const auto failures =
      std::ranges::count_if(sweep.rows, [](const RankSweepRow& row) { return !row.error.empty(); });
  require<Error>(failures == 0, "{} of {} runs failed", failures, sweep.rows.size());
}

}  // namespace lockstep
