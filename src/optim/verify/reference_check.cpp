#include "optim/verify/reference_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"
#include "optim/option_checks.hpp"
#include "optim/verify/sample_gradients.hpp"
#include "optim/verify/step_snapshot.hpp"

namespace lockstep {
namespace {

using reference::Expected;
using Values = std::vector<double>;

/// For the norm and what follows from it, which a back end may sum in scaled fp32.
constexpr double kNormTolerance = 1e-6;

Expected within(double value, double relative) { return {value, relative * std::abs(value)}; }

}  // namespace

/// One checked step. Every rank walks through the same calls, whatever the data says, and so meets
/// each of rank 0's requests. Only rank 0 receives values, and only its findings count.
class ReferenceCheck::Audit {
 public:
  Audit(const StepContext& context, const Subject& subject, std::vector<Piece> pieces)
      : context_(context),
        world_(context.world),
        subject_(subject),
        layout_(subject.layout),
        pieces_(std::move(pieces)),
        sender_(context),
        gradients_(context, subject, pieces_) {}

  void copy_gradients(Index bucket) { gradients_.copy(bucket); }
  void add_round(Index terms) { gradients_.add_round(terms, sender_); }

  void take_snapshot(const StepOptions& step, Index number) {
    for (const auto& updater : subject_.updaters)
      traces_.push_back(updater->trace(pieces_, number, options().check_bytes));
    before_ = std::make_unique<StepSnapshot>(context_, subject_, pieces_, step);
    for (const StepSnapshot::Request& request : before_->requests)
      tally_ = {tally_.loss + request.tally.loss, tally_.count + request.tally.count};
  }

  /// The first mismatch, or nothing.
  std::string find_mismatch(const StepResult& result) {
    if (!has_rounds(options())) add_round(world_.size());
    count_gradients();
    for_each_piece([&](int rank, std::size_t index) { check_sum(index, rank); });
    if (options().reduction == Reduction::allreduce) check_returned_gradients();
    measure_sums();
    const std::vector<StepResult> results = world_.all_gather(result);
    const std::optional<SkipReason> veto = find_veto();
    for (int rank = 0; world_.is_root() && rank < world_.size(); ++rank)
      expect_decision(results[rank], rank, veto ? *veto : check_figures(results[rank], rank));
    check_counters(result);
    for (const auto& trace : traces_) {
      if (trace) note(trace->verify(sender_));
    }
    // Stage two starts from what stage one has vouched for: where the ranks' gradients nearly
    // cancel, a correctly rounded sum can send an update the other way than the exact one.
    for_each_piece([&](int rank, std::size_t index) {
      if (subject_.state.holds(rank, pieces_[index])) check_state(index, rank, result);
    });
    check_weights();
    return world_.is_root() ? mismatch_ : std::string();
  }

 private:
  template <class Visit>
  void for_each_piece(const Visit& visit) {
    sender_.for_each_rank(world_.size(), [&](int rank) {
      for (std::size_t index = 0; index < pieces_.size(); ++index) visit(rank, index);
    });
  }

  Values fetch(const Piece& piece, TensorView view) {
    return sender_.fetch(view, piece.elements.size());
  }
  TensorView sums_of(const Piece& piece) const {
    return subject_.storage.sums(piece.tensor, piece.elements);
  }
  bool is_callers(ParamId id) const {
    return layout_.tensors()[id].format.gradients != Owner::optimizer;
  }

  void count_gradients() {
    ranks_with_gradient_.resize(layout_.tensor_count());
    const TensorView own =
        flat_view(before_->has_gradient.data(), DType::fp32, layout_.tensor_count());
    sender_.for_each_rank(world_.size(), [&](int /*rank*/) {
      const Values flags = sender_.fetch(own, own.size());
      for (std::size_t id = 0; id < flags.size(); ++id) ranks_with_gradient_[id] += flags[id];
    });
  }

  /// Known on rank 0 only.
  bool has_gradient(ParamId id) const { return ranks_with_gradient_[id] > 0; }

  /// A lone rank has no sum apart from the caller's buffer, which may then hold anything.
  bool has_sum(ParamId id) const {
    return world_.size() > 1 || !is_callers(id) || has_gradient(id);
  }

  void check_sum(std::size_t index, int rank) {
    const Piece& piece = pieces_[index];
    const bool has_all = options().reduction == Reduction::allreduce && !is_callers(piece.tensor);
    if (!has_sum(piece.tensor) || (!subject_.state.holds(rank, piece) && !has_all)) return;
    const Values reduced = fetch(piece, sums_of(piece));
    compare("the reduced gradient", piece, rank, reduced, [&](std::size_t i) {
      return gradients_.expected(index, static_cast<Index>(i), reduced[i]);
    });
    if (rank == piece.owner && options().reduction == Reduction::allreduce)
      vouch_for(index, reduced);
  }

  void vouch_for(std::size_t index, const Values& values) {
    vouched_.resize(pieces_.size());
    vouched_[index].assign(values.begin(), values.end());
  }

  /// Once they have been rounded to the view's type.
  void expect_vouched_values(std::string_view quantity, std::size_t index, int rank,
                             TensorView view) {
    compare(quantity, pieces_[index], rank, fetch(pieces_[index], view), [&](std::size_t i) {
      return Expected{reference::round_to(view.dtype, vouched_[index][i])};
    });
  }

  void check_returned_gradients() {
    for_each_piece([&](int rank, std::size_t index) {
      const Piece& piece = pieces_[index];
      if (!is_callers(piece.tensor) || !has_sum(piece.tensor)) return;
      expect_vouched_values("the returned gradient", index, rank,
                            subject_.storage.gradients(piece.tensor, piece.elements));
    });
  }

  void check_weights() {
    SampleCopy weights(pieces_, context_.stream);
    for (std::size_t index = 0; index < pieces_.size(); ++index) {
      const Piece& piece = pieces_[index];
      subject_.schedule.fetch(layout_.bucket_at(piece.elements.begin));
      weights.take(index, subject_.storage.weights(piece.tensor, piece.elements));
    }
    for_each_piece([&](int rank, std::size_t index) {
      expect_vouched_values("the gathered weight", index, rank, weights[index]);
    });
  }

  /// Each owner measures all of its shards, by the reference's own arithmetic.
  void measure_sums() {
    BlockStats own;
    for (ParamId id = 0; world_.rank() < layout_.ranks() && id < layout_.tensor_count(); ++id) {
      if (layout_.tensors()[id].format.frozen() || !has_sum(id)) continue;
      for (const Piece& piece : layout_.pieces_of(id, kLongestCheckedPiece, world_.rank())) {
        const TensorView sums = sums_of(piece);
        for (const double value : reference::decode(
                 download(context_.stream, sums.as<std::byte>(), sums.bytes()), sums.dtype)) {
          own.sum_squares += value * value;
          own.largest = std::max(own.largest, std::abs(value));
        }
        note_progress();
      }
    }
    for (const BlockStats& part : world_.all_gather(own)) {
      sum_squares_ += part.sum_squares;
      largest_ = std::max(largest_, part.largest);
    }
  }

  /// A reason to skip that leaves the ranks' other figures free to differ. Collective.
  std::optional<SkipReason> find_veto() const {
    const auto in_fp32 = [](auto... values) {
      return fmt::format(
          "{} ", fmt::join(std::vector<float>{(static_cast<float>(values) + 0.0F)...}, " "));
    };
    const StepSnapshot::Request& own = before_->requests[world_.rank()];
    std::string settings = in_fp32(own.gradient_scale, own.has_count, own.max_norm);
    for (std::int32_t group = 0; group <= std::ssize(options().groups); ++group) {
      const GroupSettings& s = subject_.groups[group];
      settings += in_fp32(s.lr, 1 - s.beta1, 1 - s.beta2, s.eps, s.weight_decay, s.maximize,
                          s.eps_form, 1 - s.momentum, s.nesterov, s.muon_scaling);
    }
    settings = hash_of(settings);
    const std::vector<std::string> all = world_.all_gather(settings);
    if (std::ranges::any_of(before_->requests, &StepSnapshot::Request::skip))
      return SkipReason::requested;
    if (std::ranges::count(all, settings) != world_.size()) return SkipReason::ranks_disagree;
    return std::nullopt;
  }

  /// What the mean is over.
  double terms() const {
    return static_cast<double>(options().sum_micro_batches ? world_.size()
                                                           : term_count(options(), world_.size()));
  }

  double max_norm() const {
    const double given = before_->requests.front().max_norm;
    return given >= 0 ? given : options().max_norm;
  }

  bool is_counted() const { return before_->requests.front().has_count || options().tallies > 0; }

  double scale() const {
    const double given = before_->requests.front().gradient_scale;
    return given > 0 ? given : before_->counters.loss_scale;
  }

  /// Multiplies the summed gradient to give that of the mean loss.
  double unscale() const {
    return (is_counted() ? options().nominal_count / tally_.count : 1 / terms()) / scale();
  }

  GroupSettings settings_of(const TensorOptions& tensor) const {
    GroupSettings settings = subject_.groups[tensor.group];
    settings.lr =
        reference::scheduled_rate(options().schedule, settings.lr, before_->counters.updates);
    settings.weight_decay *= tensor.decays ? 1 : 0;
    return settings;
  }

  /// Returns the decision that the right figures lead to.
  SkipReason check_figures(const StepResult& result, int rank) {
    // The ranks need agree on the rate and the scale only in fp32.
    const double slack = rank == 0 ? 1e-12 : 0x1p-23;
    expect("the learning rate", rank, result.lr,
           {settings_of({}).lr, slack * subject_.groups[0].lr});
    expect("the loss scale", rank, result.loss_scale, within(scale(), slack));
    expect("the count of examples", rank, result.count, within(tally_.count, 1e-12));
    if (tally_.count > 0)
      expect("the loss", rank, result.loss, within(tally_.loss / tally_.count, 1e-9));
    const bool has_examples = tally_.count > 0 && std::isfinite(tally_.count);
    if (is_counted() && !has_examples) return SkipReason::no_examples;

    const double norm = std::sqrt(sum_squares_) * unscale();
    expect("the gradient norm", rank, result.grad_norm, within(norm, kNormTolerance));
    if (!std::isfinite(norm)) return SkipReason::not_finite;
    const double clip = reference::clip_factor(norm, max_norm());
    expect("the clip factor", rank, result.clip_factor, within(clip, kNormTolerance));
    // On the very edge, either decision is right.
    const auto edge = [&](SkipReason reason) {
      return result.skip == reason ? 1 - kNormTolerance : 1 + kNormTolerance;
    };
    if (reference::overflow_ratio(largest_ * unscale(), clip, layout_.largest_gradient()) >
        edge(SkipReason::too_large))
      return SkipReason::too_large;
    const double threshold =
        reference::spike_threshold(before_->recent_norms, options().skip_spikes);
    return norm > threshold * edge(SkipReason::spike) ? SkipReason::spike : SkipReason::none;
  }

  void expect_decision(const StepResult& result, int rank, SkipReason right) {
    if (result.skip == right) return;
    note(fmt::format("the decision on rank {} is '{}', and should be '{}'", rank,
                     describe(result.skip), describe(right)));
  }

  void check_counters(const StepResult& result) {
    const bool has_own_scale = before_->requests.front().gradient_scale > 0;
    StepCounters right = reference::counters_after(before_->counters, result.skip, tally_.loss,
                                                   options().loss_scaling);
    if (has_own_scale) right.loss_scale = before_->counters.loss_scale;
    const auto counters = world_.all_gather(subject_.state.counts().counters());
    for (int rank = 0; rank < world_.size(); ++rank) {
      expect("the next loss scale", rank, counters[rank].loss_scale, {right.loss_scale});
      expect_count("the count of updates", rank, counters[rank].updates, right.updates);
      expect_count("the count of skips", rank, counters[rank].skips, right.skips);
    }
    // Another rank's wrong count shows in the bias correction of its shard.
    const std::vector<std::uint64_t> counts = subject_.state.counts().update_counts();
    for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
      expect_count("the count of updates of " + layout_.tensors()[id].name, 0, counts[id],
                   before_->update_counts[id] + (!result.skipped() && has_gradient(id) ? 1 : 0));
    }
  }

  /// Checks the state that `rank` holds, slot by slot and then the masters.
  void check_state(std::size_t index, int rank, const StepResult& result) {
    const Piece& piece = pieces_[index];
    const TensorPlan& tensor = layout_.tensors()[piece.tensor];
    const UpdateRule& rule = *tensor.format.rule;
    const bool updated = !result.skipped() && has_gradient(piece.tensor);
    ReferenceUpdate update{settings_of(tensor.options),
                           tensor.shape,
                           before_->update_counts[piece.tensor] + 1,
                           {},
                           {},
                           {}};
    update.gradient = fetch(piece, sums_of(piece));
    const double factor = updated ? unscale() * result.clip_factor : 0;
    for (double& value : update.gradient) value *= factor;

    const auto check = [&](const NamedState& state) {
      const Values old = fetch(piece, before_->state[index][state.index]);
      Values now = fetch(piece, subject_.state.view(state, piece.elements));
      std::vector<Expected> right;
      if (updated)
        right = state.is_master() ? rule.expect_master(old, update)
                                  : rule.expect_slot(state.index - 1, old, update);
      compare(state.description, piece, rank, now, [&](std::size_t i) {
        const Expected exact = updated ? right[i] : Expected{old[i]};
        const bool is_rounded = state.dtype != DType::fp32 &&
                                (state.is_master() ? exact.admits_rounded(now[i], state.dtype)
                                                   : exact.admits_neighbour(now[i], state.dtype));
        return is_rounded ? Expected{now[i]} : exact;
      });
      return now;
    };
    const std::vector<NamedState> states = state_of(layout_, piece.tensor);
    for (const NamedState& slot : std::span(states).subspan(1))
      update.new_slots.push_back(check(slot));
    if (updated && world_.is_root()) check_transform(index, rank, rule, update);
    const Values masters = check(states.front());
    if (rank == piece.owner) vouch_for(index, masters);
  }

  /// Checks what went into the rule's transform, if it has one, and adds what came out to `update`.
  void check_transform(std::size_t index, int rank, const UpdateRule& rule,
                       ReferenceUpdate& update) {
    const auto& trace = traces_[std::ranges::find(rules_, &rule) - rules_.begin()];
    if (!trace) return;
    const TransformTrace::Ends& ends = trace->ends_of(index);
    const std::vector<Expected> right = rule.expect_transform_input(update);
    compare("the direction", pieces_[index], rank, ends.input, [&](std::size_t i) {
      return right[i].admits_rounded(ends.input[i], ends.dtype) ? Expected{ends.input[i]}
                                                                : right[i];
    });
    update.transformed = ends.output;
  }

  template <class ExpectedAt>
  void compare(std::string_view quantity, const Piece& piece, int rank, const Values& actual,
               const ExpectedAt& expected_at) {
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const Expected expected = expected_at(i);
      if (expected.admits(actual[i])) continue;
      const Index element =
          piece.elements.begin - layout_.elements_of(piece.tensor).begin + static_cast<Index>(i);
      const std::string& tensor = layout_.tensors()[piece.tensor].name;
      return expect(fmt::format("{} of {}, element {},", quantity, tensor, element), rank,
                    actual[i], expected);
    }
  }

  void expect(std::string_view quantity, int rank, double actual, Expected expected) {
    if (expected.admits(actual)) return;
    note(fmt::format("{} on rank {} is {:.9g}, and should be {:.9g} within {:.2g}", quantity, rank,
                     actual, expected.value, expected.tolerance));
  }

  void expect_count(std::string_view quantity, int rank, std::uint64_t actual,
                    std::uint64_t right) {
    if (actual == right) return;
    note(fmt::format("{} on rank {} is {}, and should be {}", quantity, rank, actual, right));
  }

  void note(std::string mismatch) {
    if (mismatch_.empty()) mismatch_ = std::move(mismatch);
  }

  const Options& options() const { return subject_.options; }

  const StepContext& context_;
  const HostGroup& world_;
  const Subject& subject_;
  const ParamLayout& layout_;
  std::vector<Piece> pieces_;
  std::vector<const UpdateRule*> rules_ = layout_.rules();
  /// By rule, or null.
  std::vector<std::shared_ptr<TransformTrace>> traces_;
  SampleSender sender_;
  SampleGradients gradients_;
  std::unique_ptr<StepSnapshot> before_;
  Values ranks_with_gradient_;
  /// By piece, its owner's sums, and later its masters, which all ranks must then have a copy of.
  std::vector<std::vector<float>> vouched_;
  LossTally tally_;

  // The findings.
  double sum_squares_ = 0;
  double largest_ = 0;
  std::string mismatch_;
};

ReferenceCheck::ReferenceCheck(const StepContext& context, const Subject& subject)
    : context_(context),
      subject_(subject),
      sample_(subject.layout, subject.options),
      period_(subject.options.check_every.value_or(context.sizes.check_period)) {}

ReferenceCheck::~ReferenceCheck() = default;

Index ReferenceCheck::snapshot_bytes(const ParamLayout& layout, const Options& options) {
  if (options.check_every == 0) return 0;
  // The sum, and copies of the gradient, the master and the weight; and where it is held, the
  // state.
  const Index size = CheckSample(layout, options).size();
  const Index held = zero_stage(options) > 0 ? size / layout.ranks() : size;
  Index traces = 0;
  for (const UpdateRule* rule : layout.rules()) traces += rule->trace_bytes(layout, options);
  return traces + bytes_of<reference::RankSum>(size) + bytes_of<float>(3 * size + 3 * held);
}

bool ReferenceCheck::is_due(Index step) const {
  return period_ > 0 && (is_forced_ || step % period_ == 0);
}

ReferenceCheck::Audit& ReferenceCheck::audit_of(Index step) {
  // By the step, so that a resumed run goes on with the rotation.
  if (!audit_) audit_ = std::make_unique<Audit>(context_, subject_, sample_.pieces(step / period_));
  return *audit_;
}

void ReferenceCheck::copy_gradients(Index step, Index bucket) {
  const Phase phase(context_.device, Work::check);
  audit_of(step).copy_gradients(bucket);
}

void ReferenceCheck::add_round(Index step, Index terms) {
  const SlowWork slow("a reference check");
  const Phase phase(context_.device, Work::check);
  audit_of(step).add_round(terms);
  context_.world.barrier();  // So that no rank waits for rank 0 outside the slow work.
}

void ReferenceCheck::take_snapshot(Index step, const StepOptions& options) {
  const SlowWork slow("a reference check");
  const Phase phase(context_.device, Work::check);
  context_.world.run_and_sync_errors([&] { audit_of(step); });
  audit_->take_snapshot(options, step / period_);
}

void ReferenceCheck::verify(Index step, const StepResult& result) {
  const SlowWork slow("a reference check");
  const Phase phase(context_.device, Work::check);
  const std::string mismatch = std::exchange(audit_, nullptr)->find_mismatch(result);
  context_.world.run_and_sync_errors([&] {
    if (mismatch.empty()) return;
    throw Error(fmt::format("the reference check failed at step {}: {}", step, mismatch));
  });
  is_forced_ = result.skipped();
  ++passed_;
}

}  // namespace lockstep
