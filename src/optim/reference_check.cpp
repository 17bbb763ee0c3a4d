#include "optim/reference_check.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "core/cpu_device.hpp"
#include "core/error.hpp"
#include "optim/reference_math.hpp"

namespace lockstep {
namespace {

using reference::Expected;
using Values = std::vector<double>;

constexpr Index kLongestFetch = Index{1} << 16;
constexpr std::array kQuantities{Quantity::master, Quantity::m, Quantity::v};

/// For the norm and what follows from it, which a back end may sum in scaled fp32.
constexpr double kNormTolerance = 1e-6;

Expected within(double value, double relative) { return {value, relative * std::abs(value)}; }

}  // namespace

/// One checked step. Every rank walks through the same calls, whatever the data says, and so meets
/// each of rank 0's requests. Only rank 0 receives values, and only its findings count.
class ReferenceCheck::Audit {
 public:
  Audit(const StepContext& context, const Subject& subject)
      : world_(context.world), stream_(context.stream), subject_(subject), layout_(subject.layout) {
    for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
      std::ranges::copy(layout_.pieces_of(id, kLongestFetch), std::back_inserter(pieces_));
    }
    world_.together([&] {
      gradients_before_ = allocate_host_memory(subject.reducer.gradients().bytes());
      state_before_ =
          allocate_host_memory(bytes_of<float>(3 * AdamState::held_count(layout_, options())));
    });
    copy_inputs();
    copy_state();
  }

  /// The first mismatch, or nothing.
  std::string find_mismatch(const StepResult& result) {
    for (const Piece& piece : pieces_) check_sum(piece);
    const std::vector<StepResult> results = world_.all_gather(result);
    for (int rank = 0; rank < world_.size(); ++rank) check_decision(results[rank], rank);
    check_counters(result);
    // Stage two starts from what stage one has vouched for: where the ranks' gradients nearly
    // cancel, a correctly rounded sum can send Adam the other way than the exact one.
    for (const Piece& piece : pieces_) check_update(piece, result);
    return world_.is_root() ? mismatch_ : std::string();
  }

 private:
  void copy_inputs() {
    const TensorView gradients = subject_.reducer.gradients();
    stream_.copy_now(gradients_before_.data(), gradients.data, gradients.bytes());

    std::string written;
    for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
      written.push_back(subject_.reducer.is_written(id) ? 'y' : 'n');
    }
    written_ = world_.all_gather(written);

    LossTally own;
    for (const LossTally& tally :
         download(stream_, subject_.ledger.tallies(), options().micro_batches)) {
      own = {own.loss + tally.loss, own.tokens + tally.tokens};
    }
    for (const LossTally& tally : world_.all_gather(own)) {
      tally_ = {tally_.loss + tally.loss, tally_.tokens + tally.tokens};
    }
  }

  void copy_state() {
    counters_before_ = subject_.state.counters().download(stream_).front();
    update_counts_before_ = subject_.state.update_counts().download(stream_);
    for (const Quantity quantity : kQuantities) {
      for (Index bucket = 0; bucket < layout_.bucket_count(); ++bucket) {
        const Range held = subject_.state.held(bucket);
        const TensorView live = subject_.state.view(quantity, held);
        stream_.copy_now(state_before(quantity, held).data, live.data, live.bytes());
      }
    }
  }

  TensorView state_before(Quantity quantity, Range elements) const {
    const Index first =
        static_cast<Index>(quantity) * AdamState::held_count(layout_, options()) +
        (options().sharded ? layout_.offset_in_shards(elements.begin) : elements.begin);
    return state_before_.view(DType::fp32).elements({first, first + elements.size()});
  }

  /// What `view` holds on rank `source`; empty on any rank but 0.
  Values fetch(int source, TensorView view) {
    if (!world_.is_root() && world_.rank() != source) return {};
    bytes_.resize(view.bytes());
    if (world_.rank() == source) stream_.copy_now(bytes_.data(), view.data, view.bytes());
    if (!world_.is_root()) {
      world_.send(0, bytes_.data(), view.bytes());
      return {};
    }
    if (source != 0) world_.receive(source, bytes_.data(), view.bytes());
    return reference::decode(bytes_, view.dtype);
  }

  void check_sum(const Piece& piece) {
    const DType dtype = options().gradient_dtype;
    const int ranks = world_.size();
    std::vector<reference::RankSum> sums(world_.is_root() ? piece.elements.size() : 0);
    for (int rank = 0; rank < ranks; ++rank) {
      if (written_[rank][piece.tensor] != 'y') continue;
      const Values terms = fetch(rank, gradients_before_.view(dtype).elements(piece.elements));
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i].add(terms[i]);
    }

    for (int rank = 0; rank < ranks; ++rank) {
      if (rank != piece.owner && !options().every_rank_has_sum()) continue;
      const Values reduced = fetch(rank, subject_.reducer.gradients().elements(piece.elements));
      compare("the reduced gradient", piece, rank, reduced, [&](std::size_t i) {
        const bool overflowed = !std::isfinite(reduced[i]) && sums[i].may_overflow(dtype, ranks);
        return overflowed ? Expected{reduced[i]} : sums[i].expected(dtype, ranks);
      });
      if (rank != piece.owner) continue;
      for (const double value : reduced) {
        sum_squares_ += value * value;
        largest_ = std::max(largest_, std::abs(value));
      }
    }
  }

  /// Multiplies the summed gradient to give that of the mean loss.
  double unscale() const {
    const double weight = options().nominal_tokens > 0 ? options().nominal_tokens / tally_.tokens
                                                       : 1.0 / world_.size();
    return weight / counters_before_.loss_scale;
  }

  void check_decision(const StepResult& result, int rank) {
    const AdamWOptions& adamw = options().adamw;
    const double lr = reference::scheduled_rate(adamw.schedule, counters_before_.updates);
    expect("the learning rate", rank, result.lr, {lr, 1e-12 * adamw.schedule.lr});
    expect("the loss scale", rank, result.loss_scale, {counters_before_.loss_scale});
    expect("the count of valid tokens", rank, result.tokens, {tally_.tokens});
    if (tally_.tokens > 0)
      expect("the loss", rank, result.loss, within(tally_.loss / tally_.tokens, 1e-9));

    SkipReason skip = SkipReason::no_tokens;
    if (options().nominal_tokens == 0 || tally_.tokens > 0) {
      const double norm = std::sqrt(sum_squares_) * unscale();
      expect("the gradient norm", rank, result.grad_norm, within(norm, kNormTolerance));
      skip = SkipReason::not_finite;
      if (std::isfinite(norm)) {
        const double clip = reference::clip_factor(norm, adamw.max_norm);
        expect("the clip factor", rank, result.clip_factor, within(clip, kNormTolerance));
        // On the very edge, either decision is right.
        const double edge = result.skipped() ? 1 - kNormTolerance : 1 + kNormTolerance;
        const bool too_large = reference::overflow_ratio(largest_ * unscale(), clip) > edge;
        skip = too_large ? SkipReason::too_large : SkipReason::none;
      }
    }
    if (result.skip != skip) {
      note(fmt::format("the decision on rank {} is '{}', and should be '{}'", rank,
                       describe(result.skip), describe(skip)));
    }
  }

  bool is_updated(ParamId id, const StepResult& result) const {
    const auto has_gradient = [id](const std::string& flags) { return flags[id] == 'y'; };
    return !result.skipped() && std::ranges::any_of(written_, has_gradient);
  }

  void check_counters(const StepResult& result) {
    const StepCounters right =
        reference::counters_after(counters_before_, result.skip, options().adamw.loss_scaling);
    const auto counters = world_.all_gather(subject_.state.counters().download(stream_).front());
    for (int rank = 0; rank < world_.size(); ++rank) {
      expect("the next loss scale", rank, counters[rank].loss_scale, {right.loss_scale});
      expect_count("the count of updates", rank, counters[rank].updates, right.updates);
      expect_count("the count of skips", rank, counters[rank].skips, right.skips);
    }
    // Another rank's wrong count shows in the bias correction of its shard.
    const std::vector<std::uint64_t> counts = subject_.state.update_counts().download(stream_);
    for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
      expect_count("the count of updates of " + layout_.tensors()[id].name, 0, counts[id],
                   update_counts_before_[id] + (is_updated(id, result) ? 1 : 0));
    }
  }

  void check_update(const Piece& piece, const StepResult& result) {
    Values weights;
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (!subject_.state.holds(rank, piece)) continue;
      Values masters = check_state(piece, rank, result);
      if (rank == piece.owner) weights = std::move(masters);
    }
    for (double& weight : weights) weight = reference::round_to(options().weight_dtype, weight);
    for (int rank = 0; rank < world_.size(); ++rank) {
      compare("the gathered weight", piece, rank,
              fetch(rank, subject_.weights.weights().elements(piece.elements)),
              [&](std::size_t i) { return Expected{weights[i]}; });
    }
  }

  /// Checks the moments and masters that `rank` holds, and returns the masters.
  Values check_state(const Piece& piece, int rank, const StepResult& result) {
    const auto before = [&](Quantity q) { return fetch(rank, state_before(q, piece.elements)); };
    const auto after = [&](Quantity q) {
      return fetch(rank, subject_.state.view(q, piece.elements));
    };
    const Values sum = fetch(rank, subject_.reducer.gradients().elements(piece.elements));
    const Values old_m = before(Quantity::m);
    const Values old_v = before(Quantity::v);
    const Values old_master = before(Quantity::master);
    const Values m = after(Quantity::m);
    const Values v = after(Quantity::v);
    Values master = after(Quantity::master);

    const bool updated = is_updated(piece.tensor, result);
    const double factor = updated ? unscale() * result.clip_factor : 0;
    const reference::AdamW adamw(options().adamw, result.lr, layout_.tensors()[piece.tensor].decay,
                                 update_counts_before_[piece.tensor] + 1);
    compare("the first moment m", piece, rank, m, [&](std::size_t i) {
      return updated ? adamw.m(old_m[i], sum[i] * factor) : Expected{old_m[i]};
    });
    compare("the second moment v", piece, rank, v, [&](std::size_t i) {
      return updated ? adamw.v(old_v[i], sum[i] * factor) : Expected{old_v[i]};
    });
    compare("the master weight", piece, rank, master, [&](std::size_t i) {
      return updated ? adamw.master(old_master[i], m[i], v[i]) : Expected{old_master[i]};
    });
    return master;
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

  const StepOptions& options() const { return subject_.options; }

  const World& world_;
  Stream& stream_;
  Subject subject_;
  const ParamLayout& layout_;
  std::vector<Piece> pieces_;
  std::vector<std::byte> bytes_;

  // The snapshot.
  Buffer gradients_before_;
  Buffer state_before_;
  StepCounters counters_before_;
  std::vector<std::uint64_t> update_counts_before_;
  /// By rank and tensor, 'y' where there is a gradient.
  std::vector<std::string> written_;
  LossTally tally_;

  // The findings.
  double sum_squares_ = 0;
  double largest_ = 0;
  std::string mismatch_;
};

ReferenceCheck::ReferenceCheck(const StepContext& context, const Subject& subject)
    : context_(context), subject_(subject) {}

ReferenceCheck::~ReferenceCheck() = default;

Index ReferenceCheck::snapshot_bytes(const ParamLayout& layout, const StepOptions& options) {
  if (options.check_every == 0) return 0;
  return layout.size() * size_of(options.gradient_dtype) +
         bytes_of<float>(3 * AdamState::held_count(layout, options));
}

bool ReferenceCheck::is_due() const {
  const Index period = subject_.options.check_every;
  return period > 0 && (owed_ || (steps_ + 1) % period == 0);
}

void ReferenceCheck::take_snapshot() { audit_ = std::make_unique<Audit>(context_, subject_); }

void ReferenceCheck::verify(const StepResult& result) {
  const Phase phase(context_.device, "reference check");
  const std::string mismatch = std::exchange(audit_, nullptr)->find_mismatch(result);
  context_.world.together([&] {
    if (mismatch.empty()) return;
    throw Error(fmt::format("the reference check failed at step {}: {}", steps_ + 1, mismatch));
  });
  owed_ = result.skipped();
  ++passed_;
}

}  // namespace lockstep
