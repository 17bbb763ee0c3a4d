#pragma once

#include <vector>

#include "core/index.hpp"
#include "core/param_access.hpp"
#include "optim/layout/tensor_plan.hpp"

namespace lockstep {

/// A run of one tensor's elements that one rank owns.
struct Piece {
  ParamId tensor;
  /// In the layout.
  Range elements;
  int owner;
};

/// The part of the layout that holds the tensors of one format.
struct Segment {
  Format format;
  Range elements;
  Range buckets;
};

/// Gives each element a position and an owner. It allocates nothing for them.
///
/// In a segment, tensors follow each other in order, with gaps only for alignment and for the
/// padding that they ask for. The segment is padded to
/// a multiple of kBlockSize per rank, and cut into equal buckets, of which the last may be shorter;
/// a bucket is cut into one shard per rank. Tensors are cut into blocks at each multiple of
/// kBlockSize. So the blocks, and with them the order in which the norm is summed, depend on
/// neither the rank count nor the bucket size.
class ParamLayout {
 public:
  ParamLayout(std::vector<TensorPlan> tensors, int ranks, Index bucket_elements);

  const std::vector<TensorPlan>& tensors() const { return tensors_; }
  ParamId tensor_count() const { return static_cast<ParamId>(tensors_.size()); }
  int ranks() const { return ranks_; }

  const std::vector<Segment>& segments() const { return segments_; }
  /// The number of the one that holds a position.
  Index segment_at(Index position) const;
  const Format& format_at(Index position) const { return segments_[segment_at(position)].format; }

  Index bucket_count() const { return segments_.empty() ? 0 : segments_.back().buckets.end; }
  Range bucket(Index index) const;
  Range shard(Index bucket_index, int rank) const;
  /// The buckets that are not frozen, in the order in which a forward pass first needs them.
  std::vector<Index> trained_buckets() const;

  Range elements_of(ParamId id) const { return places_[id].elements; }
  /// The numbers of the buckets that hold part of the tensor, or of its padding.
  Range buckets_of(ParamId id) const;
  /// The tensor, cut where its owner changes and into at most `longest` elements.
  std::vector<Piece> pieces_of(ParamId id, Index longest) const;
  /// Where an element lies when its owner's shards of the segment are put end to end.
  Index offset_in_shards(Index position) const;

  std::vector<Block> blocks() const;
  /// The numbers of the blocks between two multiples of kBlockSize.
  Range blocks_in(Range elements) const {
    return {blocks_before(elements.begin), blocks_before(elements.end)};
  }
  /// Those that are not frozen, which come first.
  Index trained_block_count() const { return trained_blocks_; }
  /// The least that an update rule in use declares.
  double largest_gradient() const;

 private:
  struct Place {
    Range elements;
    Index first_block = 0;
  };

  void add_segment(const Format& format, const std::vector<ParamId>& members);
  Index bucket_at(Index position) const;
  Index padded_end(ParamId id) const { return elements_of(id).end + tensors_[id].padding; }
  /// The first of `placed_` that ends, with its padding, after a position.
  std::vector<ParamId>::const_iterator tensor_from(Index position) const;
  Index blocks_before(Index position) const;

  std::vector<TensorPlan> tensors_;
  int ranks_;
  Index bucket_size_ = 0;
  std::vector<Place> places_;
  /// The tensors that have elements, by position.
  std::vector<ParamId> placed_;
  std::vector<Segment> segments_;
  Index block_count_ = 0;
  Index trained_blocks_ = 0;
};

}  // namespace lockstep
