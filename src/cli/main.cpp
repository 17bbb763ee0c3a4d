#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <thread>
#include <vector>

#include "cli/commands.hpp"
#include "cli/signals.hpp"
#include "comm/activity.hpp"
#include "core/environment.hpp"
#include "lockstep/version.hpp"

namespace lockstep {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

constexpr std::string_view kUsage = R"(Data-parallel training, alone or under mpirun or srun.

Usage: lockstep COMMAND [OPTIONS]

Commands:
  train        Train or fine-tune a language model
  eval         Measure a model's loss on some data
  sample       Write text with a model, or chat with it
  export       Write a checkpoint as a Hugging Face folder
  data         Show what a step of a run trained on
  doctor       Check this hardware, and time its transfers
  sweep        Train once for each combination of some options
  scale        Sweep over rank counts, strongly or weakly
  plan         Predict what fits, and how long it takes, at any rank count
  report       Plot runs and sweeps on one HTML page
  bench step   Time the optimizer step
  bench save   Time a checkpoint against a plain write

`lockstep COMMAND --help` lists a command's options, and `lockstep --version` gives the version.
)";

/// The library names its options in its own way.
std::string in_terms_of_options(const std::exception& error) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 22> kSpellings{
      {{"`lr`", "--lr"},
       {"`beta1`", "--beta1"},
       {"`beta2`", "--beta2"},
       {"`eps`", "--eps"},
       {"`weight_decay`", "--weight-decay"},
       {"`max_norm`", "--clip"},
       {"`skip_spikes`", "--skip-spikes"},
       {"`schedule.warmup`", "--warmup"},
       {"`schedule.kind`", "--schedule"},
       {"`schedule.decay_steps`", "--decay-steps"},
       {"`loss_scaling.initial`", "--loss-scale"},
       {"`bucket_size`", "--bucket-size"},
       {"`zero`", "--zero"},
       {"`shard_ranks`", "--shard-ranks"},
       {"`reduction`", "--reduce"},
       {"`check_every`", "--check-every"},
       {"`compare_every`", "--compare-every"},
       {"`device`", "--device"},
       {"`threads`", "--threads"},
       {"`transport`", "--transport"},
       {"`timeout`", "--timeout"},
       {"`share_gpu`", "--share-gpu"}}};
  std::string message = error.what();
  for (const auto& [name, spelling] : kSpellings) {
    while (message.find(name) != std::string::npos)
      message.replace(message.find(name), name.size(), spelling);
  }
  return message;
}

void dispatch(const HostGroup& world, Console& console, std::span<const std::string> arguments) {
  const auto word = [&](std::size_t index) {
    return index < arguments.size() ? arguments[index] : "";
  };
  const auto after = [&](std::size_t words) {
    return Invocation{world, console, arguments.subspan(words)};
  };
  const auto is_help = [](const std::string& text) {
    return text == "--help" || text == "-h" || text == "help";
  };

  if (word(0) == "train") return run_train(after(1));
  if (word(0) == "eval") return run_eval(after(1));
  if (word(0) == "sample") return run_sample(after(1));
  if (word(0) == "export") return run_export(after(1));
  if (word(0) == "doctor") return run_doctor(after(1));
  if (word(0) == "bench" && word(1) == "step") return run_bench_step(after(2));
  if (word(0) == "bench" && word(1) == "save") return run_bench_save(after(2));
  if (word(0) == "--version") return console.result("lockstep " LOCKSTEP_VERSION_STRING "\n");
  if (is_help(word(0)) || (word(0) == "bench" && is_help(word(1)))) return console.result(kUsage);

  if (word(0) == "bench")
    throw InputError("bench needs what to time: `bench step` or `bench save`", Reach::all_ranks);
  const std::string fault =
      arguments.empty() ? "no command given" : "unknown command '" + word(0) + "'";
  throw InputError(
      fault +
          "; the commands are train, eval, sample, export, data, doctor, sweep, scale, plan, "
          "report, bench "
          "step and bench save",
      Reach::all_ranks);
}

/// MPI starts before the options are parsed, and must keep to the time-out too. A value that is
/// wrong is refused later.
double early_timeout(std::span<const std::string> arguments) {
  double seconds = 0;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const std::string& word = arguments[index];
    if (word.starts_with("--timeout=")) seconds = std::strtod(&word[word.find('=') + 1], nullptr);
    if (index > 0 && arguments[index - 1] == "--timeout")
      seconds = std::strtod(word.c_str(), nullptr);
  }
  return seconds > 0 ? seconds : kDefaultTimeout;
}

int status_for(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
}

/// Under a launcher, every rank but the first leaves the work to that one.
int run_alone(void (*command)(const LoneInvocation&), std::span<const std::string> arguments) {
  for (const char* name : {"PMIX_RANK", "OMPI_COMM_WORLD_RANK"}) {
    if (const std::string_view rank = environment(name); !rank.empty() && rank != "0") return 0;
  }
  Console console(true);
  try {
    command({console, arguments.subspan(1)});
    return 0;
  } catch (const std::exception& error) {
    console.notice(fmt::format("error: {}", in_terms_of_options(error)));
    return status_for(error);
  }
}

int run(std::span<const std::string> arguments) {
  const std::string name = arguments.empty() ? "" : arguments.front();
  if (name == "scale") return run_alone(run_scale, arguments);
  if (name == "sweep") return run_alone(run_sweep, arguments);
  if (name == "data") return run_alone(run_data, arguments);
  if (name == "plan") return run_alone(run_plan, arguments);
  if (name == "report") return run_alone(run_report, arguments);

  catch_signals();
  if (name == "train") catch_termination();
  const StallPolicy policy{early_timeout(arguments)};
  MpiSession session(policy);
  const std::unique_ptr<HostGroup> group = make_mpi_group(MPI_COMM_WORLD, policy);
  const HostGroup& world = *group;
  Console console(world.is_root());
  if (world.is_root()) report_termination();
  console.tell_launcher("ready");  // All ranks have their handlers.
  try {
    dispatch(world, console, arguments);
    session.set_timeout(world.timeout());
    return 0;
  } catch (const std::exception& exception) {
    const int status = status_for(exception);
    const auto* error = dynamic_cast<const Error*>(&exception);
    if (world.size() == 1 || (error != nullptr && error->reach() == Reach::all_ranks)) {
      console.notice(fmt::format("error: {}", in_terms_of_options(exception)));
      return status;
    }
    // The others do not know, and would wait for this rank until their time is up. If rank 0
    // has met the same fault, the pause lets it end the job with a single message.
    if (!world.is_root()) std::this_thread::sleep_for(std::chrono::seconds(1));
    std::string message = in_terms_of_options(exception);
    if (message.find(current_moment()) == std::string::npos) message += ", " + current_moment();
    fmt::print(stderr, "lockstep: error on rank {}: {}\n", world.rank(), message);
    static_cast<void>(std::signal(SIGTERM, SIG_DFL));
    MPI_Abort(MPI_COMM_WORLD, status);
    return status;
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  try {
    return lockstep::run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "lockstep: error: %s\n", error.what()));
    return lockstep::kFailed;
  }
}
