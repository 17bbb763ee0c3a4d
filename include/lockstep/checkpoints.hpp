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

/// A folder of one run's checkpoints, named by their steps. All calls on it are collective.
class Checkpoints {
 public:
  /// Makes the folder if need be, and locks it against other jobs. Refuses one that not all ranks
  /// can see. The newest `keep` checkpoints stay, or with 0 all.
  Checkpoints(const World& world, const std::filesystem::path& folder, Index keep = 2);
  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) noexcept;
  ~Checkpoints();

  /// Loads the newest that is whole, with a notice for each that is not. Returns nothing only if
  /// there are none at all: if none is whole, it throws CheckpointError.
  [[nodiscard]] std::optional<Resumed> resume(ShardedAdamW& optimizer);

  /// If the folder had checkpoints, resume() must have come first. `step` must be later than
  /// theirs. Old ones are removed only once this one is whole, and damaged ones never.
  void save(const ShardedAdamW& optimizer, Index step, std::string_view extra = {});

  /// For the saves that follow: with 0, a run that may have diverged pushes out no sound state.
  void set_keep(Index keep);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
