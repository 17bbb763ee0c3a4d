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

ParamLayout::ParamLayout(std::vector<TensorPlan> tensors, int ranks, Index bucket_elements,
                         Partition partition)
    : tensors_(std::move(tensors)), ranks_(ranks), partition_(partition), places_(tensors_.size()) {
  require(ranks > 0 && bucket_elements > 0,
          "a layout needs ranks, and buckets that hold something");
  bucket_size_ = round_up(std::min(bucket_elements, kMostPositions), bucket_step());
  const std::vector<Index> unit_of_tensor =
      pooled_units() > 0 ? make_units(bucket_elements) : std::vector<Index>();
  std::map<FormatKey, std::vector<ParamId>> members;
  for (ParamId id = 0; id < tensor_count(); ++id) {
    if (element_count(tensors_[id].shape) > 0) members[key_of(tensors_[id].format)].push_back(id);
  }
  for (const auto& [key, ids] : members) add_segment(ids, unit_of_tensor);
}

std::vector<Index> ParamLayout::make_units(Index bucket_elements) {
  std::vector<Index> unit_of_tensor;
  Index room = 0;
  for (ParamId id = 0; id < tensor_count(); ++id) {
    const TensorPlan& tensor = tensors_[id];
    if (id == 0 || tensor.unit != tensors_[id - 1].unit || (!tensor.unit && room <= 0)) {
      units_.emplace_back();
      room = bucket_elements;
    }
    room = std::max<Index>(0, room - element_count(tensor.shape));
    units_.back().is_pinned |= tensor.uses > 1;
    unit_of_tensor.push_back(std::ssize(units_) - 1);
  }
  Index turns = 0;
  Index pinned = 0;
  for (Unit& unit : units_) {
    unit.turn = turns;
    unit.slot = unit.is_pinned ? pooled_units() + pinned++ : turns++ % pooled_units();
  }
  return unit_of_tensor;
}

Index ParamLayout::close_unit_bucket(Index end, Index unit) {
  end = round_up(end, bucket_step());
  units_[unit].buckets.push_back(std::ssize(unit_buckets_));
  unit_buckets_.push_back(
      {{unit_buckets_.empty() ? 0 : unit_buckets_.back().elements.end, end}, unit});
  return end;
}

void ParamLayout::add_segment(const std::vector<ParamId>& members,
                              const std::vector<Index>& unit_of_tensor) {
  const Index start = segments_.empty() ? 0 : segments_.back().elements.end;
  Index end = start;
  for (const ParamId id : members) {
    const Index size = element_count(tensors_[id].shape);
    Index begin = round_up(end, alignment_for(size));
    if (!units_.empty() && end > start && unit_of_tensor[id] != unit_of_tensor[placed_.back()]) {
      // It keeps its offset within a block, and so is cut into the blocks of any other stage.
      begin = close_unit_bucket(end, unit_of_tensor[placed_.back()]) + begin % kBlockSize;
    }
    const Range elements{begin, begin + size};
    end = elements.end + tensors_[id].padding;
    require<TensorError>(end <= kMostPositions, "the tensors up to {} are too large",
                         tensors_[id].name);
    places_[id] = {elements, block_count_};
    placed_.push_back(id);
    block_count_ += ceil_div(elements.end, kBlockSize) - begin / kBlockSize;
  }
  end = units_.empty() ? round_up(end, bucket_step())
                       : close_unit_bucket(end, unit_of_tensor[members.back()]);
  const Index buckets_end = units_.empty() ? bucket_count() + ceil_div(end - start, bucket_size_)
                                           : std::ssize(unit_buckets_);
  const Format& format = tensors_[members.front()].format;
  segments_.push_back({format, {start, end}, {bucket_count(), buckets_end}});
  if (!format.frozen()) trained_blocks_ = block_count_;
}

Index ParamLayout::segment_at(Index position) const {
  const auto ends_before = [=](const Segment& segment) { return segment.elements.end <= position; };
  return std::ranges::partition_point(segments_, ends_before) - segments_.begin();
}

Index ParamLayout::bucket_at(Index position) const {
  if (!units_.empty()) {
    const auto ends_before = [=](const UnitBucket& bucket) {
      return bucket.elements.end <= position;
    };
    return std::ranges::partition_point(unit_buckets_, ends_before) - unit_buckets_.begin();
  }
  const Segment& segment = segments_[segment_at(position)];
  return segment.buckets.begin + (position - segment.elements.begin) / bucket_size_;
}

Range ParamLayout::bucket(Index index) const {
  if (!units_.empty()) return unit_buckets_[index].elements;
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

std::vector<const UpdateRule*> ParamLayout::rules() const {
  std::vector<const UpdateRule*> rules;
  for (const Segment& segment : segments_) {
    if (!segment.format.frozen() && std::ranges::count(rules, segment.format.rule) == 0)
      rules.push_back(segment.format.rule);
  }
  return rules;
}

double ParamLayout::largest_gradient() const {
  double least = std::numeric_limits<double>::infinity();
  for (const UpdateRule* rule : rules()) least = std::min(least, rule->largest_gradient());
  return least;
}

Range ParamLayout::buckets_of(ParamId id) const {
  const Range elements = elements_of(id);
  if (elements.empty()) return {};
  return {bucket_at(elements.begin), bucket_at(padded_end(id) - 1) + 1};
}

std::span<const ParamId> ParamLayout::tensors_in(Range elements) const {
  const auto starts_inside = [&](ParamId id) { return elements_of(id).begin < elements.end; };
  const auto first = tensor_from(elements.begin);
  return {first, std::partition_point(first, placed_.end(), starts_inside)};
}

std::vector<Piece> ParamLayout::pieces_in(Range elements, Index longest) const {
  std::vector<Piece> pieces;
  for (const ParamId id : tensors_in(elements)) {
    for (Range rest = intersect(elements, elements_of(id)); !rest.empty();
         rest.begin = pieces.back().elements.end) {
      const Index index = bucket_at(rest.begin);
      const Range whole = bucket(index);
      const auto owner = static_cast<int>((rest.begin - whole.begin) / (whole.size() / ranks_));
      pieces.push_back({id, piece_of(intersect(rest, shard(index, owner)), longest, 0), owner});
    }
  }
  return pieces;
}

std::vector<Piece> ParamLayout::pieces_of(ParamId id, Index longest, int owner) const {
  std::vector<Piece> pieces;
  const Range buckets = buckets_of(id);
  for (Index index = buckets.begin; index < buckets.end; ++index) {
    const Range owned = intersect(elements_of(id), shard(index, owner));
    for (Index part = 0; part < ceil_div(owned.size(), longest); ++part)
      pieces.push_back({id, piece_of(owned, longest, part), owner});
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
  append_blocks({0, kMostPositions}, table);
  return table;
}

void ParamLayout::append_blocks(Range positions, std::vector<Block>& table) const {
  for (const ParamId id : tensors_in(positions)) {
    const Range elements = intersect(positions, elements_of(id));
    for (Index position = elements.begin; position < elements.end;) {
      const Index end = std::min(elements.end, round_up(position + 1, kBlockSize));
      table.push_back({position, position - elements_of(id).begin, id,
                       static_cast<std::int32_t>(end - position)});
      position = end;
    }
  }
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
