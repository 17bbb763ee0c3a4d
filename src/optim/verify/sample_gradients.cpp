#include "optim/verify/sample_gradients.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/cpu/cpu_device.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

SampleCopy::SampleCopy(const std::vector<Piece>& pieces, Stream& stream)
    : stream_(stream), views_(pieces.size()) {
  for (const Piece& piece : pieces) offsets_.push_back(offsets_.back() + piece.elements.size());
  memory_ = allocate_host_memory(bytes_of<float>(size()));
}

void SampleCopy::take(std::size_t piece, TensorView from) {
  views_[piece] = from;
  if (!from.is_given()) return;
  views_[piece].data = memory_.as<float>() + offsets_[piece];
  stream_.copy_now(views_[piece].data, from.data, from.bytes());
}

SampleGradients::SampleGradients(const StepContext& context, const ReferenceCheck::Subject& subject,
                                 const std::vector<Piece>& pieces)
    : subject_(subject),
      pieces_(pieces),
      own_(pieces, context.stream),
      is_ordered_(subject.options.reduction == Reduction::ordered),
      terms_(term_count(subject.options, context.world.size())),
      sums_(context.world.is_root() ? own_.size() : 0) {
  const int groups = context.world.size() / subject.layout.ranks();
  roundings_ = ceil_div(terms_, context.world.size()) * (groups > 1 ? groups + 1 : 1);
}

void SampleGradients::copy(Index bucket) {
  const Range whole = subject_.layout.bucket(bucket);
  const auto start_of = [](const Piece& piece) { return piece.elements.begin; };
  for (auto piece = std::ranges::lower_bound(pieces_, whole.begin, {}, start_of);
       piece != pieces_.end() && start_of(*piece) < whole.end; ++piece) {
    const TensorView gradient = subject_.storage.gradients(piece->tensor, piece->elements);
    own_.take(piece - pieces_.begin(), subject_.reducer.is_in_term(piece->tensor)
                                           ? gradient
                                           : TensorView{.dtype = gradient.dtype});
  }
}

void SampleGradients::add_round(Index terms, SampleSender& sender) {
  sender.for_each_rank(terms, [&](int /*rank*/) {
    for (std::size_t piece = 0; piece < pieces_.size(); ++piece) {
      Index at = own_.offset_of(piece);
      for (const double term : sender.fetch(own_[piece], pieces_[piece].elements.size())) {
        reference::RankSum& sum = sums_[at++];
        sum.add(term);
        // Rounding first to fp64 never changes the fp32 sum of two fp32 values.
        if (is_ordered_) sum.sum = static_cast<float>(sum.sum);
      }
    }
  });
}

reference::Expected SampleGradients::expected(std::size_t piece, Index element,
                                              double actual) const {
  const reference::RankSum& sum = sums_[own_.offset_of(piece) + element];
  // Exactly, unless the processor flushes subnormal numbers to zero.
  if (is_ordered_) return {sum.sum, static_cast<double>(terms_) * FLT_MIN};
  // The caller's gradients are widened before they travel.
  const Format& format = subject_.layout.tensors()[pieces_[piece].tensor].format;
  const reference::SumPlan plan{
      format.gradients == Owner::optimizer ? format.gradient_dtype : DType::fp32, terms_,
      roundings_};
  return !std::isfinite(actual) && sum.may_overflow(plan) ? reference::Expected{actual}
                                                          : sum.expected(plan);
}

}  // namespace lockstep
