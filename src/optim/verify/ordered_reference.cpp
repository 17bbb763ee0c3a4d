#include "optim/verify/ordered_reference.hpp"

#include <string>

#include "optim/verify/sample_sender.hpp"

namespace lockstep {

OrderedReference::OrderedReference(const StepContext& context, const ParamLayout& layout)
    : context_(context), layout_(layout) {
  context.world.run_and_sync_errors([&] {
    if (context.world.is_root()) sums_.resize(bytes(layout) / size_of(DType::fp32));
  });
}

Index OrderedReference::bytes(const ParamLayout& layout) {
  Index end = 0;
  for (const Segment& segment : layout.segments()) {
    if (!segment.format.frozen()) end = segment.elements.end;
  }
  return bytes_of<float>(end);
}

void OrderedReference::add_round(const Storage& storage, const GradientReducer& reducer) {
  std::string own;
  for (ParamId id = 0; id < layout_.tensor_count(); ++id)
    own.push_back(!layout_.tensors()[id].format.frozen() && reducer.is_in_term(id) ? 'y' : 'n');
  const std::vector<std::string> has_term = context_.world.all_gather(own);

  SampleSender samples(context_);
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    for (const Piece& piece : layout_.pieces_of(id, SampleSender::kLongestPiece)) {
      const TensorView gradient = storage.gradients(id, piece.elements);
      for (int rank = 0; rank < layout_.ranks(); ++rank) {
        if (has_term[rank][id] != 'y') continue;
        Index position = piece.elements.begin;
        for (const double term :
             samples.fetch(rank, gradient.data, gradient.dtype, gradient.size())) {
          // Rounding first to fp64 never changes the fp32 sum of two fp32 values.
          sums_[position] = static_cast<float>(sums_[position] + term);
          ++position;
        }
      }
    }
  }
}

std::span<const float> OrderedReference::sums(const Piece& piece) const {
  if (sums_.empty()) return {};
  return std::span(sums_).subspan(piece.elements.begin, piece.elements.size());
}

}  // namespace lockstep
