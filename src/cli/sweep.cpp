#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "cli/study_options.hpp"
#include "cli/train_command.hpp"
#include "core/host.hpp"
#include "io/file_lock.hpp"
#include "io/input_file.hpp"
#include "io/new_file.hpp"
#include "study/option_sweep.hpp"
#include "study/study.hpp"
#include "train/data/corpus_checks.hpp"
#include "train/train_plan.hpp"

namespace lockstep {
namespace {

struct SweepSettings {
  std::vector<std::string> varied;
  std::vector<std::string> for_train;
  std::string out;
  Index ranks = 1;
  Launcher launcher;
  Abscissa x = Abscissa::tokens;
  bool fits = false;
  bool json = false;
};

/// Makes all of train's checks that need neither its ranks nor its devices.
class RunChecker {
 public:
  RunChecker(Console& console, int ranks) : console_(console), ranks_(ranks) {}

  void check(const std::vector<std::string>& arguments) {
    const std::optional<TrainCommand> command = parse_train_options({console_, arguments});
    if (!command) reject("--help is no option of a run");
    const TrainSettings& settings = command->settings;
    require(!settings.data.empty(), "--data is required");
    const ModelSource source = inspect_model(model_request(settings));
    require_weights_to_adapt(source);
    const Index seq_len = shape_step(settings, source.config(), ranks_, {}).seq_len;
    for (const auto& paths : paths_by_source(settings))
      check_data({"--data", paths, settings.data_format, settings.out}, source, seq_len,
                 settings.packing);
    if (!settings.val_data.empty())
      check_data({"--val-data", settings.val_data, settings.data_format, settings.out}, source,
                 seq_len, settings.packing);
  }

 private:
  void check_data(const CorpusRequest& request, const ModelSource& source, Index seq_len,
                  Packing packing) {
    if (!opened_.emplace(request.paths, request.raw, source.name(), seq_len, packing).second)
      return;
    const auto corpus = open_corpus(request, source, [](const std::string& /*each_run_tells*/) {});
    require_one_tokenizer({&corpus, 1}, source);
    const bool is_stream = resolve_packing(packing, {&corpus, 1}) == Packing::stream;
    require(corpus->size() > (is_stream ? seq_len : 1), "{}: {} is too short for --seq-len {}",
            request.option, corpus->name(), seq_len);
  }

  Console& console_;
  int ranks_;
  std::set<std::tuple<std::vector<std::string>, RawFormat, std::string, Index, Packing>> opened_;
};

void show_run(const Console& console, const SweepRun& run, std::size_t width) {
  const auto loss = [&](const char* name) {
    const double value = number_in(run.result, name);
    return std::isfinite(value) ? fmt::format("{:.4f}", value) : "-";
  };
  const std::string status = run.result.value("status", "");
  const std::string error = run.result.value("error", "");
  console.line(fmt::format(
      "{:<{}}{:>10}{:>10}{:>9}{:>10.3g}{}{}", run.name, width, loss("val_loss"), loss("loss"),
      abbreviated(number_in(run.result, "tokens")), number_in(run.result, "flops"),
      status == "finished" ? "" : "  " + status, status == "failed" ? ": " + error : ""));
}

void finish_runs(const SweepSettings& settings, OptionSweep& sweep, const Console& console) {
  const std::filesystem::path out = settings.out;
  std::size_t width = 3;
  for (const SweepRun& run : sweep.runs()) width = std::max(width, run.name.size());
  console.line(fmt::format("{:<{}}{:>10}{:>10}{:>9}{:>10}", "run", width, "val loss", "loss",
                           "tokens", "FLOPs"));
  replace_file(out / kSweepFile, sweep.json());
  for (SweepRun& run : sweep.runs()) {
    if (!run.is_over()) {
      const std::filesystem::path log = out / (run.name + ".log");
      remove_path(log);
      const RunOutcome outcome =
          settings.launcher.train(settings.ranks, sweep.arguments_of(run, out), log);
      const bool is_first = std::ranges::all_of(
          sweep.runs(), [](const SweepRun& each) { return each.result.empty(); });
      if (outcome.is_bad_input && is_first && OptionSweep::rows_in(out / kSweepFile).empty() &&
          !is_there(out / run.name / "checkpoints")) {
        for (const auto& path : {log, out / kSweepFile}) remove_path(path);
        reject("{}: {}", run.name, outcome.error);
      }
      run.take_result(out / run.name, outcome);
      replace_file(out / kSweepFile, sweep.json());
      replace_file(out / "sweep.csv", sweep.csv());
    }
    show_run(console, run, width);
  }
}

void write_report(const SweepSettings& settings, const Console& console) {
  const std::filesystem::path page = std::filesystem::path(settings.out) / "report.html";
  Study study = Study::find_in({settings.out});
  try {
    if (settings.fits) study.law = fit_scaling_law(study.runs);
  } catch (const InputError& error) {
    console.notice(error.what());
  }
  if (study.law) console.line(study.law->describe());
  replace_file(page, report_page(study, settings.x));
  console.line("report: " + page.string());
}

}  // namespace

void run_sweep(const LoneInvocation& call) {
  SweepSettings settings;
  CommandLine options(
      "sweep",
      "Run `lockstep train` for each combination of some options. All other options go to it");
  options.add_repeated("--vary", settings.varied,
                       "An option and its values, as in lr=1e-3,3e-3; give one for each");
  options.add_path("--out", settings.out, "A new folder, or that of a sweep to finish");
  options.add("--ranks", settings.ranks, "Of each run");
  add_launcher_options(options, settings.launcher);
  add_report_options(options, settings.x, settings.fits);
  options.add_flag("--json", settings.json, "Print sweep.json, and nothing else, on stdout");
  options.make_required("--vary");
  options.make_required("--out");
  options.pass_on_others(settings.for_train);
  if (!call.parse(options)) return;
  if (settings.json) call.console.reserve_stdout();

  Launcher::require_no_launcher("sweep");
  require(settings.ranks > 0 && settings.ranks <= 1 << 20, "--ranks must be from 1 to 2^20");
  const std::filesystem::path out = settings.out;
  OptionSweep sweep(settings.varied, settings.for_train, call.arguments);
  RunChecker checker(call.console, static_cast<int>(settings.ranks));
  for (const SweepRun& run : sweep.runs())
    for_option(run.name, [&] { checker.check(sweep.arguments_of(run, out)); });

  std::error_code unreadable;
  const std::filesystem::path lock_file = out / ".lock";
  require(!out.empty() && (!is_there(out) || is_there(out / kSweepFile) || is_there(lock_file) ||
                           is_empty(out, unreadable)),
          "--out: choose a new or empty folder, or a sweep's, and not '{}'", settings.out);
  for_option("--out", [&] { make_folder(out); });
  const FileLock lock = for_option("--out", [&] { return FileLock(lock_file); });
  if (is_there(out / kSweepFile)) sweep.take_up(out / kSweepFile);

  finish_runs(settings, sweep, call.console);
  if (settings.json) call.console.result(sweep.json());
  const auto failures = std::ranges::count_if(
      sweep.runs(), [](const SweepRun& run) { return run.result["status"] == "failed"; });
  if (failures < std::ssize(sweep.runs())) write_report(settings, call.console);
  require<Error>(failures == 0, "{} of {} runs failed; the same command tries them again", failures,
                 sweep.runs().size());
}

}  // namespace lockstep
