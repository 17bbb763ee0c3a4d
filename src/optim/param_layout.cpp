#include "optim/param_layout.hpp"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "core/error.hpp"

namespace lockstep {

ParamLayout::ParamLayout(std::vector<ParamSpec> tensors, int ranks, Index bucket_elements)
    : tensors_(std::move(tensors)), ranks_(ranks) {
  constexpr Index kMostElements = Index{1} << 57;
  require(ranks > 0 && bucket_elements > 0,
          "a layout needs ranks, and buckets that hold something");
  std::set<std::string_view> names;
  for (const ParamSpec& tensor : tensors_) {
    require(names.insert(tensor.name).second,
            "two tensors are named {}; declare a tied weight once, with two uses", tensor.name);
    require(tensor.uses > 0, "{} must have at least one use", tensor.name);
    const Index begin = used_blocks_ * kBlockSize;
    require(begin + tensor.size() <= kMostElements, "the tensors up to {} are too large",
            tensor.name);
    elements_.push_back({begin, begin + tensor.size()});
    parameter_count_ += tensor.size();
    used_blocks_ += ceil_div(tensor.size(), kBlockSize);
  }
  size_ = round_up(used_blocks_, ranks) * kBlockSize;
  bucket_size_ = round_up(std::min(bucket_elements, kMostElements), ranks * kBlockSize);
}

Range ParamLayout::shard(Index bucket_index, int rank) const {
  const Range whole = bucket(bucket_index);
  return piece_of(whole, whole.size() / ranks_, rank);
}

Range ParamLayout::buckets_of(ParamId id) const {
  const Range elements = elements_[id];
  if (elements.empty()) return {};
  return {elements.begin / bucket_size_, ceil_div(elements.end, bucket_size_)};
}

std::vector<Piece> ParamLayout::pieces_of(ParamId id, Index longest) const {
  std::vector<Piece> pieces;
  const Range buckets = buckets_of(id);
  for (Index index = buckets.begin; index < buckets.end; ++index) {
    for (int rank = 0; rank < ranks_; ++rank) {
      const Range owned = intersect(elements_[id], shard(index, rank));
      for (Index part = 0; part < ceil_div(owned.size(), longest); ++part) {
        pieces.push_back({id, piece_of(owned, longest, part), rank});
      }
    }
  }
  return pieces;
}

Index ParamLayout::offset_in_shards(Index element) const {
  const Range whole = bucket(element / bucket_size_);
  return whole.begin / ranks_ + (element - whole.begin) % (whole.size() / ranks_);
}

std::vector<Block> ParamLayout::blocks() const {
  std::vector<Block> table;
  table.reserve(size_ / kBlockSize);
  for (ParamId id = 0; id < tensor_count(); ++id) {
    for (Index left = elements_[id].size(); left > 0; left -= kBlockSize) {
      table.push_back({id, static_cast<std::int32_t>(std::min(left, kBlockSize))});
    }
  }
  table.resize(size_ / kBlockSize);
  return table;
}

}  // namespace lockstep
