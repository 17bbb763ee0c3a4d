#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/stopwatch.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "train/model_runner.hpp"
#include "train/optimized_weights.hpp"
#include "train/train_plan.hpp"

namespace lockstep {

struct Validation {
  /// With several sources, their mean by --data-weights.
  double loss = 0;
  /// Empty without several.
  std::vector<double> by_source{};
};

/// Of a run so far, less the steps that --skip-steps lists.
struct Spent {
  Index tokens = 0;
  double flops = 0;
};

struct StepRecord {
  /// From 1.
  Index step = 0;
  StepReport report;
  double seconds = 0;
  /// All that were processed, targets or not.
  Index tokens = 0;
  PhaseSeconds phases;
  /// After the update, where it was measured.
  std::optional<Validation> validation;
  /// For a skipped step: why, and in which tensor.
  std::string skip_cause;
  /// With this step.
  Spent spent;
  double epoch = 0;
};

/// Where a run stands: all that it needs to go on, beside the optimizer's state.
struct RunTotals {
  Index steps = 0;
  /// The position in the series of sequences.
  Index sequences = 0;
  Index skipped_steps = 0;
  Index reference_checks = 0;
  double seconds = 0;
  /// How many steps in a row were skipped at the end, beside those that were to be or had no
  /// target.
  Index final_skips = 0;
  /// If it was measured after the last step.
  std::optional<Validation> validation{};
  /// A lone source needs none.
  std::vector<SourcePlace> sources{};
  Spent spent{};
};

struct CheckpointHooks {
  /// Called on all ranks when a checkpoint is due. The observer has then heard of every step.
  std::function<void(const RunTotals&)> save;
  /// If this holds on any rank, all save and stop within two steps.
  std::function<bool()> wants_stop;
  /// The same, and they give up a validation for it.
  std::function<bool()> is_interrupted{};
};

class TooManySkips : public Error {
 public:
  using Error::Error;
};

/// The training loop. All calls but the accessors are collective.
class Trainer {
 public:
  using Observer = std::function<void(const StepRecord&)>;

  Trainer(const World& world, const TrainPlan& plan);

  /// Gives the optimizer the frozen weights, which no checkpoint holds.
  void prepare_to_load();

  // One of these two comes before run().
  void start_afresh();
  /// Once the optimizer has been loaded.
  void resume_from(const RunTotals& totals);

  /// Of the weights as they are; or nothing, if there is no data for it or it was interrupted.
  std::optional<Validation> validate(const CheckpointHooks& hooks);
  /// Tells `observe` of every step, once and in order, on every rank.
  RunTotals run(const Observer& observe, const CheckpointHooks& hooks = {});

  /// Of the weights as they are, on a few sequences of the last batch, or the next that have a
  /// target.
  double sample_loss();

  bool is_over() const;
  /// Or 0.
  Index audit_period() const { return audit_period_; }
  ShardedAdamW& optimizer() { return optimizer_; }
  const ShardedAdamW& optimizer() const { return optimizer_; }

 private:
  /// A step whose work is queued, and whose result has not been read.
  struct Launched {
    Index step;
    StepReport report;
    const PhaseClock* clock;
    Range sequences;
  };

  void advance(const Observer& observe, const CheckpointHooks& hooks);
  Launched launch_step(StepOptions options);
  void catch_up(const Observer& observe);
  void compute(Range sequences, Objective objective);
  void audit();
  std::string explain_skip(const Launched& launched);
  std::string find_overflow(Range sequences);
  bool is_due(Index period) const { return period > 0 && totals_.steps % period == 0; }
  const RunTotals& current_totals();
  void read_step(const Launched& launched, std::optional<Validation> validation,
                 const Observer& observe);
  void require_progress(const StepRecord& record) const;

  const Runtime& runtime_;
  const TrainPlan& plan_;
  Mixture data_ = plan_.data.training;
  /// Two, since one step is launched before the last is read.
  std::array<PhaseClock, 2> phase_clocks_;
  ShardedAdamW optimizer_;
  OptimizedWeights weights_;
  ModelRunner runner_;
  RunTotals at_start_;
  RunTotals totals_;
  Stopwatch clock_;
  /// A result is read only once the next step is queued, so that the device never runs dry.
  std::optional<Launched> unread_;
  double last_busy_seconds_ = 0;
  bool has_first_weights_ = false;
  bool is_asked_to_stop_ = false;
  Index audit_period_ = 0;
  /// Those of the last step that was computed.
  Range last_sequences_{0, plan_.settings.global_batch};
  /// Where the forward pass overflows in the present run of skipped steps, once that is known.
  std::string overflow_;
};

}  // namespace lockstep
