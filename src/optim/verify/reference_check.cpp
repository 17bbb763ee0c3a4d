#include "optim/verify/reference_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "optim/verify/ordered_reference.hpp"
#include "optim/verify/sample_sender.hpp"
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
  Audit(const StepContext& context, const Subject& subject, const StepOptions& step,
        std::unique_ptr<OrderedReference> ordered)
      : world_(context.world),
        subject_(subject),
        layout_(subject.layout),
        samples_(context),
        ordered_(std::move(ordered)),
        before_(context, subject, step) {
    for (const StepSnapshot::Request& request : before_.requests) {
      tally_ = {tally_.loss + request.tally.loss, tally_.count + request.tally.count};
    }
  }

  /// The first mismatch, or nothing.
  std::string find_mismatch(const StepResult& result) {
    for (const Part& part : before_.parts) check_sum(part);
    const std::vector<StepResult> results = world_.all_gather(result);
    const std::optional<SkipReason> veto = find_veto();
    for (int rank = 0; rank < world_.size(); ++rank) {
      expect_decision(results[rank], rank, veto ? *veto : check_figures(results[rank], rank));
    }
    check_counters(result);
    // Stage two starts from what stage one has vouched for: where the ranks' gradients nearly
    // cancel, a correctly rounded sum can send an update the other way than the exact one.
    for (const Part& part : before_.parts) check_update(part, result);
    return world_.is_root() ? mismatch_ : std::string();
  }

 private:
  using Part = StepSnapshot::Part;

  Values fetch(int source, const Piece& piece, DType dtype, const void* data) {
    return samples_.fetch(source, data, dtype, piece.elements.size());
  }

  Values fetch(int source, const Piece& piece, TensorView view) {
    return fetch(source, piece, view.dtype, view.data);
  }

  TensorView sums_of(const Piece& piece) const {
    return subject_.storage.sums(piece.tensor, piece.elements);
  }

  std::vector<reference::RankSum> sum_over_ranks(const Part& part) {
    const Piece& piece = part.piece;
    std::vector<reference::RankSum> sums(world_.is_root() ? piece.elements.size() : 0);
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (before_.has_gradient[rank][piece.tensor] != 'y') continue;
      const Values terms = fetch(rank, piece, part.gradient);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i].add(terms[i]);
    }
    return sums;
  }

  void check_sum(const Part& part) {
    const Piece& piece = part.piece;
    const DType dtype = sums_of(piece).dtype;
    const int ranks = world_.size();
    const auto sums = ordered_ ? std::vector<reference::RankSum>() : sum_over_ranks(part);
    // A lone rank has no sum apart from the caller's buffer, which may then hold anything.
    const bool callers = layout_.tensors()[piece.tensor].format.gradients != Owner::optimizer;
    if (callers && ranks == 1 && !has_gradient(piece.tensor)) return;

    for (int rank = 0; rank < ranks; ++rank) {
      const bool has_all = options().reduction == Reduction::allreduce && !callers;
      if (!subject_.state.holds(rank, piece) && !has_all) continue;
      const Values reduced = fetch(rank, piece, sums_of(piece));
      compare("the reduced gradient", piece, rank, reduced, [&](std::size_t i) {
        // Exactly, unless the processor flushes subnormal numbers to zero.
        if (ordered_) return Expected{ordered_->sums(piece)[i], terms() * FLT_MIN};
        const bool overflowed = !std::isfinite(reduced[i]) && sums[i].may_overflow(dtype, ranks);
        return overflowed ? Expected{reduced[i]} : sums[i].expected(dtype, ranks);
      });
      if (rank != piece.owner) continue;
      for (const double value : reduced) {
        sum_squares_ += value * value;
        largest_ = std::max(largest_, std::abs(value));
      }
      if (options().reduction == Reduction::allreduce && callers)
        expect_on_all_ranks("the returned gradient",
                            subject_.storage.gradients(piece.tensor, piece.elements), piece,
                            reduced);
    }
  }

  /// Once they have been rounded to the view's type.
  void expect_on_all_ranks(std::string_view quantity, TensorView view, const Piece& piece,
                           Values values) {
    for (double& value : values) value = reference::round_to(view.dtype, value);
    for (int rank = 0; rank < world_.size(); ++rank) {
      compare(quantity, piece, rank, fetch(rank, piece, view),
              [&](std::size_t i) { return Expected{values[i]}; });
    }
  }

  /// A reason to skip that leaves the ranks' other figures free to differ. Collective.
  std::optional<SkipReason> find_veto() const {
    const auto in_fp32 = [](auto... values) {
      return fmt::format(
          "{} ", fmt::join(std::vector<float>{(static_cast<float>(values) + 0.0F)...}, " "));
    };
    const StepSnapshot::Request& own = before_.requests[world_.rank()];
    std::string settings = in_fp32(own.gradient_scale, own.has_count);
    for (std::int32_t group = 0; group <= std::ssize(options().groups); ++group) {
      const GroupSettings& s = subject_.groups[group];
      settings +=
          in_fp32(s.lr, 1 - s.beta1, 1 - s.beta2, s.eps, s.weight_decay, s.maximize, s.eps_form);
    }
    const std::vector<std::string> all = world_.all_gather(settings);
    if (std::ranges::any_of(before_.requests, &StepSnapshot::Request::skip))
      return SkipReason::requested;
    if (std::ranges::count(all, settings) != world_.size()) return SkipReason::ranks_disagree;
    return std::nullopt;
  }

  double terms() const {
    return static_cast<double>(ordered_ ? options().micro_batches : world_.size());
  }

  bool is_counted() const { return before_.requests.front().has_count || options().tallies > 0; }

  double scale() const {
    const double given = before_.requests.front().gradient_scale;
    return given > 0 ? given : before_.counters.loss_scale;
  }

  /// Multiplies the summed gradient to give that of the mean loss.
  double unscale() const {
    return (is_counted() ? options().nominal_count / tally_.count : 1 / terms()) / scale();
  }

  GroupSettings settings_of(const TensorOptions& tensor) const {
    GroupSettings settings = subject_.groups[tensor.group];
    settings.lr =
        reference::scheduled_rate(options().schedule, settings.lr, before_.counters.updates);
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
    const double clip = reference::clip_factor(norm, options().max_norm);
    expect("the clip factor", rank, result.clip_factor, within(clip, kNormTolerance));
    // On the very edge, either decision is right.
    const double edge = result.skipped() ? 1 - kNormTolerance : 1 + kNormTolerance;
    const bool too_large =
        reference::overflow_ratio(largest_ * unscale(), clip, layout_.largest_gradient()) > edge;
    return too_large ? SkipReason::too_large : SkipReason::none;
  }

  void expect_decision(const StepResult& result, int rank, SkipReason right) {
    if (result.skip == right) return;
    note(fmt::format("the decision on rank {} is '{}', and should be '{}'", rank,
                     describe(result.skip), describe(right)));
  }

  bool has_gradient(ParamId id) const {
    return std::ranges::any_of(before_.has_gradient,
                               [id](const std::string& flags) { return flags[id] == 'y'; });
  }

  void check_counters(const StepResult& result) {
    const bool has_own_scale = before_.requests.front().gradient_scale > 0;
    StepCounters right =
        reference::counters_after(before_.counters, result.skip, options().loss_scaling);
    if (has_own_scale) right.loss_scale = before_.counters.loss_scale;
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
                   before_.update_counts[id] + (!result.skipped() && has_gradient(id) ? 1 : 0));
    }
  }

  void check_update(const Part& part, const StepResult& result) {
    const Piece& piece = part.piece;
    Values weights;
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (!subject_.state.holds(rank, piece)) continue;
      Values masters = check_state(part, rank, result);
      if (rank == piece.owner) weights = std::move(masters);
    }
    expect_on_all_ranks("the gathered weight", subject_.state.weights(piece.tensor, piece.elements),
                        piece, std::move(weights));
  }

  /// Checks the state that `rank` holds, slot by slot and then the masters, which it returns.
  Values check_state(const Part& part, int rank, const StepResult& result) {
    const Piece& piece = part.piece;
    const TensorPlan& tensor = layout_.tensors()[piece.tensor];
    const UpdateRule& rule = *tensor.format.rule;
    const bool updated = !result.skipped() && has_gradient(piece.tensor);
    ReferenceUpdate update{
        settings_of(tensor.options), before_.update_counts[piece.tensor] + 1, {}, {}};
    // A lent gradient that no rank has lies nowhere.
    if (has_gradient(piece.tensor)) update.gradient = fetch(rank, piece, sums_of(piece));
    const double factor = updated ? unscale() * result.clip_factor : 0;
    for (double& value : update.gradient) value *= factor;

    const auto check = [&](const NamedState& state) {
      const Values old = fetch(rank, piece, state.dtype, part.state[state.index].data);
      Values now = fetch(rank, piece, subject_.state.view(state, piece.elements));
      std::vector<Expected> right;
      if (updated)
        right = state.is_master() ? rule.expect_master(old, update)
                                  : rule.expect_slot(state.index - 1, old, update);
      compare(state.description, piece, rank, now, [&](std::size_t i) {
        const Expected exact = updated ? right[i] : Expected{old[i]};
        const bool is_rounded =
            state.dtype != DType::fp32 && exact.admits_rounded(now[i], state.dtype);
        return is_rounded ? Expected{now[i]} : exact;
      });
      return now;
    };
    const std::vector<NamedState> states = state_of(layout_, piece.tensor);
    for (const NamedState& slot : std::span(states).subspan(1))
      update.new_slots.push_back(check(slot));
    return check(states.front());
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

  const HostGroup& world_;
  Subject subject_;
  const ParamLayout& layout_;
  SampleSender samples_;
  std::unique_ptr<OrderedReference> ordered_;
  StepSnapshot before_;
  LossTally tally_;

  // The findings.
  double sum_squares_ = 0;
  double largest_ = 0;
  std::string mismatch_;
};

ReferenceCheck::ReferenceCheck(const StepContext& context, const Subject& subject)
    : context_(context),
      subject_(subject),
      period_(subject.options.check_every.value_or(context.sizes.check_period)) {}

ReferenceCheck::~ReferenceCheck() = default;

Index ReferenceCheck::snapshot_bytes(const ParamLayout& layout, const Options& options) {
  if (options.check_every == 0) return 0;
  return StepSnapshot::bytes(layout, options) +
         (options.reduction == Reduction::ordered ? OrderedReference::bytes(layout) : 0);
}

bool ReferenceCheck::is_due(Index step) const {
  return period_ > 0 && (is_forced_ || step % period_ == 0);
}

void ReferenceCheck::add_round() {
  const SlowWork slow("a reference check");
  const Phase phase(context_.device, Work::check);
  if (!ordered_) ordered_ = std::make_unique<OrderedReference>(context_, subject_.layout);
  ordered_->add_round(subject_.storage, subject_.reducer);
  context_.world.barrier();  // So that no rank waits for rank 0 outside the slow work.
}

void ReferenceCheck::take_snapshot(const StepOptions& step) {
  const SlowWork slow("a reference check");
  const Phase phase(context_.device, Work::check);
  audit_ = std::make_unique<Audit>(context_, subject_, step, std::move(ordered_));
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
