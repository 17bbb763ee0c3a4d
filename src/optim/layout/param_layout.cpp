#include "optim/layout/param_layout.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/error.hpp"
#include "optim/rules/update_rule.hpp"

namespace lockstep {
namespace {

constexpr Index kMostPositions = Index{1} << 57;

/// Large tensors start where cuBLASLt likes them to, and small ones on a cache line.
Index alignment_for(Index size) { return size >= kBlockSize ? 128 : 16; }

using FormatKey = std::tuple<bool, DType, DType, bool, std::string_view, Owner, Owner>;

/// Orders the segments, with the frozen ones last. The norm is summed in that order, so a change
/// here changes its last bits.
FormatKey key_of(const Format& format) {
  return {format.frozen(),
          format.weight_dtype,
          format.gradient_dtype,
          format.master,
          format.frozen() ? "" : format.rule->name(),
          format.weights,
          format.gradients};
}

}  // namespace

ParamLayout::ParamLayout(std::vector<TensorPlan> tensors, int ranks, Index bucket_elements)
    : tensors_(std::move(tensors)), ranks_(ranks), places_(tensors_.size()) {
  require(ranks > 0 && bucket_elements > 0,
          "a layout needs ranks, and buckets that hold something");
  bucket_size_ = round_up(std::min(bucket_elements, kMostPositions), ranks * kBlockSize);
  std::map<FormatKey, std::vector<ParamId>> members;
  for (ParamId id = 0; id < tensor_count(); ++id) {
    if (element_count(tensors_[id].shape) > 0) members[key_of(tensors_[id].format)].push_back(id);
  }
  for (const auto& [key, ids] : members) add_segment(tensors_[ids.front()].format, ids);
}

void ParamLayout::add_segment(const Format& format, const std::vector<ParamId>& members) {
  const Index start = segments_.empty() ? 0 : segments_.back().elements.end;
  Index end = start;
  for (const ParamId id : members) {
    const Index size = element_count(tensors_[id].shape);
    const Index begin = round_up(end, alignment_for(size));
    const Range elements{begin, begin + size};
    end = elements.end + tensors_[id].padding;
    require<TensorError>(end <= kMostPositions, "the tensors up to {} are too large",
                         tensors_[id].name);
    places_[id] = {elements, block_count_};
    placed_.push_back(id);
    block_count_ += ceil_div(elements.end, kBlockSize) - begin / kBlockSize;
  }
  end = round_up(end, ranks_ * kBlockSize);
  const Range buckets{bucket_count(), bucket_count() + ceil_div(end - start, bucket_size_)};
  segments_.push_back({format, {start, end}, buckets});
  if (!format.frozen()) trained_blocks_ = block_count_;
}

Index ParamLayout::segment_at(Index position) const {
  const auto ends_before = [=](const Segment& segment) { return segment.elements.end <= position; };
  return std::ranges::partition_point(segments_, ends_before) - segments_.begin();
}

Index ParamLayout::bucket_at(Index position) const {
  const Segment& segment = segments_[segment_at(position)];
  return segment.buckets.begin + (position - segment.elements.begin) / bucket_size_;
}

Range ParamLayout::bucket(Index index) const {
  const auto ends_before = [=](const Segment& segment) { return segment.buckets.end <= index; };
  const Segment& segment = *std::ranges::partition_point(segments_, ends_before);
  return piece_of(segment.elements, bucket_size_, index - segment.buckets.begin);
}

Range ParamLayout::shard(Index bucket_index, int rank) const {
  const Range whole = bucket(bucket_index);
  return piece_of(whole, whole.size() / ranks_, rank);
}

std::vector<Index> ParamLayout::trained_buckets() const {
  std::vector<Index> order(bucket_count());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [this](Index index) { return format_at(bucket(index).begin).frozen(); });
  std::ranges::sort(order, {}, [this](Index index) {
    return std::pair(*tensor_from(bucket(index).begin), index);
  });
  return order;
}

double ParamLayout::largest_gradient() const {
  double least = std::numeric_limits<double>::infinity();
  for (const Segment& segment : segments_) {
    if (!segment.format.frozen()) least = std::min(least, segment.format.rule->largest_gradient());
  }
  return least;
}

Range ParamLayout::buckets_of(ParamId id) const {
  const Range elements = elements_of(id);
  if (elements.empty()) return {};
  return {bucket_at(elements.begin), bucket_at(padded_end(id) - 1) + 1};
}

std::vector<Piece> ParamLayout::pieces_of(ParamId id, Index longest) const {
  std::vector<Piece> pieces;
  const Range buckets = buckets_of(id);
  for (Index index = buckets.begin; index < buckets.end; ++index) {
    for (int rank = 0; rank < ranks_; ++rank) {
      const Range owned = intersect(elements_of(id), shard(index, rank));
      for (Index part = 0; part < ceil_div(owned.size(), longest); ++part) {
        pieces.push_back({id, piece_of(owned, longest, part), rank});
      }
    }
  }
  return pieces;
}

Index ParamLayout::offset_in_shards(Index position) const {
  const Range whole = bucket(bucket_at(position));
  const Index before = whole.begin - segments_[segment_at(position)].elements.begin;
  return before / ranks_ + (position - whole.begin) % (whole.size() / ranks_);
}

std::vector<Block> ParamLayout::blocks() const {
  std::vector<Block> table;
  table.reserve(block_count_);
  for (const ParamId id : placed_) {
    const Range elements = elements_of(id);
    for (Index position = elements.begin; position < elements.end;) {
      const Index end = std::min(elements.end, round_up(position + 1, kBlockSize));
      table.push_back(
          {position, position - elements.begin, id, static_cast<std::int32_t>(end - position)});
      position = end;
    }
  }
  return table;
}

std::vector<ParamId>::const_iterator ParamLayout::tensor_from(Index position) const {
  return std::ranges::partition_point(placed_,
                                      [&](ParamId id) { return padded_end(id) <= position; });
}

Index ParamLayout::blocks_before(Index position) const {
  const auto next = tensor_from(position);
  if (next == placed_.end()) return block_count_;
  const Place& place = places_[*next];
  const Index first = place.elements.begin / kBlockSize;
  return place.first_block - first +
         std::clamp(position / kBlockSize, first, ceil_div(place.elements.end, kBlockSize));
}

}  // namespace lockstep
