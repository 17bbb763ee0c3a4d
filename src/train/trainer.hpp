#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/sharded_adamw.hpp"
#include "train/model_runner.hpp"
#include "train/optimized_weights.hpp"
#include "train/train_plan.hpp"

namespace lockstep {

struct StepRecord {
  /// From 1.
  Index step = 0;
  StepReport report;
  double seconds = 0;
  /// After the update, where it was measured.
  std::optional<double> val_loss;
  /// For a skipped step: why, and in which tensor.
  std::string skip_cause;
};

struct RunTotals {
  Index skipped_steps = 0;
  /// How many steps in a row were skipped at the end.
  Index final_skips = 0;
  std::optional<double> val_loss;
  double seconds = 0;
};

/// The training loop. Its constructor and run() are collective.
class Trainer {
 public:
  using Observer = std::function<void(const StepRecord&)>;

  Trainer(const World& world, const TrainPlan& plan);

  /// Tells `observe` of every step, once and in order, on every rank.
  RunTotals run(const Observer& observe);

  const ShardedAdamW& optimizer() const { return optimizer_; }

 private:
  /// A step whose work is queued, and whose result has not been read.
  struct Launched {
    Index step;
    StepReport report;
    const Timer* timer;
  };

  Launched launch_step(Index step);
  bool is_validation_due(Index step) const;
  void conclude(const Launched& launched, std::optional<double> val_loss, const Observer& observe);
  void require_progress(const StepRecord& record) const;

  const Runtime& runtime_;
  const TrainPlan& plan_;
  /// Two, since one step is launched before the last is read.
  std::array<std::unique_ptr<Timer>, 2> timers_;
  ShardedAdamW optimizer_;
  OptimizedWeights weights_;
  ModelRunner runner_;
  RunTotals totals_;
};

}  // namespace lockstep
