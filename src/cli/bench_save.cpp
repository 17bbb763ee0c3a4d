#include <algorithm>
#include <numeric>
#include <optional>
#include <random>

#include "checkpoint/step_names.hpp"
#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "comm/activity.hpp"
#include "core/host.hpp"
#include "core/stopwatch.hpp"
#include "io/json.hpp"
#include "io/new_file.hpp"
#include "lockstep/checkpoints.hpp"
#include "runtime/optimizer_plan.hpp"
#include "train/model_lookup.hpp"
#include "train/optimized_weights.hpp"

namespace lockstep {
namespace {

Index bytes_under(const std::filesystem::path& folder) {
  Index total = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder))
    total += static_cast<Index>(file.file_size());
  return total;
}

/// The best case: one file, from a buffer that stays in the cache.
void write_plainly(const std::filesystem::path& path, Index bytes, std::span<const float> noise) {
  const std::string_view chunk(reinterpret_cast<const char*>(noise.data()), noise.size_bytes());
  NewFile file(path);
  for (Index done = 0; done < bytes; done += std::ssize(chunk)) {
    file.write(chunk.substr(0, bytes - done));
    note_progress();
  }
  file.sync();
}

/// A disk might compress zeros.
void fill_state(ShardedAdamW& optimizer, const std::vector<ParamSpec>& specs,
                std::span<const float> noise) {
  for (ParamId id = 0; id < std::ssize(specs); ++id) {
    std::vector<float> values(specs[id].size());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::abs(noise[i % noise.size()]);
    for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v})
      optimizer.write(quantity, id, values);
  }
}

double middle_of(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[values.size() / 2], values[(values.size() - 1) / 2]);
}

}  // namespace

void run_bench_save(const Invocation& call) {
  std::string model = "gpt2";
  std::string out;
  Index rounds = 5;
  DType dtype = DType::fp32;
  bool json = false;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  CommandLine options("bench save",
                      "Time a checkpoint, in turns with a plain synced write of as many bytes");
  options.add_path("--model", model, "As for train");
  options.add_path("--out", out, "A folder on the disk to be timed; nothing is left in it");
  options.make_required("--out");
  options.add("--rounds", rounds, "How often to time each");
  options.add("--dtype", dtype, kDTypes, "Of the weights");
  options.add_flag("--json", json, "Print the result as JSON");
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const World ranks = call.start(hardware);
  const HostGroup& world = call.world;
  const auto folder = std::filesystem::path(out) /
                      world.broadcast(fmt::format("bench-{:x}", std::random_device()()));
  const std::vector<ParamSpec> specs = world.run_and_sync_errors([&] {
    require(rounds > 0, "--rounds must be positive, not {}", rounds);
    require(!world.is_root() ||
                (std::filesystem::is_directory(out) && !std::filesystem::exists(folder)),
            "--out: {} is not a folder", out);
    return inspect_model({model}).model().params.specs();
  });
  ShardedAdamW optimizer(ranks, flat_parameters(specs, dtype, DType::fp32), {.check_every = 0});
  std::vector<float> noise(Index{1} << 20);
  Random(1).fill_normal(noise, 1);
  fill_state(optimizer, specs, noise);

  const SlowWork slow("the benchmark");
  Index bytes = 0;
  std::vector<double> saves;
  std::vector<double> writes;
  std::vector<double> ratios;
  std::vector<double> pauses;
  std::optional<Checkpoints> background(std::in_place, ranks, folder / "background", 0);
  for (Index round = 0; round < rounds; ++round) {
    const Stopwatch pausing;
    background->save_in_background(optimizer, round);
    pauses.push_back(std::ranges::max(world.all_gather(pausing.seconds())));
    background->wait();
    world.run_and_sync_errors([&] {
      if (!world.is_root()) return;
      retract(folder / "background" / checkpoint::name_for(round));
      replace_file(folder / "settled", {});  // So that none pays for another's removal.
    });
    const Stopwatch saving;
    optimizer.save(folder / "checkpoint");
    saves.push_back(saving.seconds());
    world.run_and_sync_errors([&] {
      if (!world.is_root()) return;
      bytes = bytes_under(folder / "checkpoint");
      retract(folder / "checkpoint");
      replace_file(folder / "settled", {});
      const Stopwatch writing;
      write_plainly(folder / "plain", bytes, noise);
      writes.push_back(writing.seconds());
      ratios.push_back(saves.back() / writes.back());
      remove_path(folder / "plain");
      replace_file(folder / "settled", {});
    });
  }
  background.reset();
  if (!world.is_root()) return;

  remove_path(folder);
  const auto [least, most] = std::ranges::minmax(ratios);
  call.console.result(
      json ? to_text(nlohmann::ordered_json{{"bytes", bytes},
                                            {"save_s", middle_of(saves)},
                                            {"write_s", middle_of(writes)},
                                            {"background_pause_s", middle_of(pauses)},
                                            {"first_background_pause_s", pauses.front()},
                                            {"ratio", middle_of(ratios)},
                                            {"min_ratio", least},
                                            {"max_ratio", most},
                                            {"ranks", world.size()}})
           : fmt::format("{}: saved in {:.2f} s, written plainly in {:.2f} s; {:.2f}x ({:.2f} to "
                         "{:.2f}). In the background, training waits {:.2f} s\n",
                         format_bytes(bytes), middle_of(saves), middle_of(writes),
                         middle_of(ratios), least, most, middle_of(pauses)));
}

}  // namespace lockstep
