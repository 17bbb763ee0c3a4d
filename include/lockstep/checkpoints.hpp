#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "lockstep/sharded_adamw.hpp"

namespace lockstep {

struct Resumed : Loaded {
  Index step = 0;
};

/// A folder of one run's checkpoints, named by their steps. Calls on it are collective.
class Checkpoints {
 public:
  /// Makes the folder if need be, and locks it against other jobs. Refuses one that not all ranks
  /// can see. The newest `keep` checkpoints stay, or with 0 all.
  Checkpoints(const World& world, const std::filesystem::path& folder, Index keep = 2);
  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) noexcept;
  /// Waits for a save in the background, whose failure is then only a notice.
  ~Checkpoints();

  /// Loads the newest that is whole, with a notice for each that is not. Returns nothing only if
  /// there are none at all: if none is whole, it throws CheckpointError.
  [[nodiscard]] std::optional<Resumed> resume(ShardedAdamW& optimizer);

  /// If the folder had checkpoints, resume() must have come first. `step` must be later than
  /// theirs. Old ones are removed only once this one is whole, and damaged ones never.
  void save(const ShardedAdamW& optimizer, Index step, std::string_view extra = {});

  /// The same, but returns once the state has been copied to the host, and writes on a thread. That
  /// needs MPI_THREAD_MULTIPLE, and no more than half of the host's free memory, which is kept for
  /// the next time. Without those it saves at once, and returns false.
  bool save_in_background(const ShardedAdamW& optimizer, Index step, std::string_view extra = {});
  /// Returns once that checkpoint is whole, or throws why it is not. Each resume and save starts
  /// with this. Call it before MPI_Finalize.
  void wait();
  /// Not collective, and never waits: whether wait() would throw. Pass it as StepOptions::stop.
  bool has_failed() const;

  /// Checkpoints at multiples of `period` are never removed; with 0, there are no such.
  void set_keep_every(Index period);
  /// For the saves that follow: with 0, a run that may have diverged pushes out no sound state.
  void set_keep(Index keep);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
