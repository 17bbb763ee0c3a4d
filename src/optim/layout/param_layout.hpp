#pragma once

#include <span>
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

/// Tensors that are whole in memory at the same time under ZeRO-2 and ZeRO-3. Each of its formats
/// is one bucket.
struct Unit {
  std::vector<Index> buckets;
  /// It has a tied weight, which is needed at both ends of the model, and so keeps its buffers.
  bool is_pinned = false;
  /// Among the units that are not pinned.
  Index turn = 0;
  /// Which of each pool's buffers it takes.
  Index slot = 0;
};

struct Partition {
  /// Groups of ranks, each of which has all shards.
  int replicas = 1;
  /// If positive, the buckets are units, of which so many take turns in a pool.
  int pooled_units = 0;
  // For a rule that takes whole matrices: how many elements to work on together, and how many to
  // send to one rank at a time.
  Index batch_elements = 0;
  Index wave_elements = 0;
};

/// Gives each element a position and an owner. It allocates nothing for them.
///
/// In a segment, tensors follow each other in order, with gaps only for alignment and for the
/// padding that they ask for. It is cut into buckets, which are equal but for the last, or else are
/// units. A bucket is a multiple of kBlockSize for each rank, and is cut into one shard for each
/// rank of a group. Tensors are cut into blocks at each multiple of kBlockSize. So the blocks
/// depend on neither the rank count, the bucket size nor the ZeRO stage.
class ParamLayout {
 public:
  ParamLayout(std::vector<TensorPlan> tensors, int ranks, Index bucket_elements,
              Partition partition = {});

  const std::vector<TensorPlan>& tensors() const { return tensors_; }
  ParamId tensor_count() const { return static_cast<ParamId>(tensors_.size()); }
  /// Of one group.
  int ranks() const { return ranks_; }
  int all_ranks() const { return ranks_ * partition_.replicas; }
  /// The shard that a rank of the job owns.
  int owner_for(int rank) const { return rank % ranks_; }

  const std::vector<Segment>& segments() const { return segments_; }
  /// The number of the one that holds a position.
  Index segment_at(Index position) const;
  const Format& format_at(Index position) const { return segments_[segment_at(position)].format; }

  Index bucket_count() const { return segments_.empty() ? 0 : segments_.back().buckets.end; }
  Range bucket(Index index) const;
  Index bucket_at(Index position) const;
  Range shard(Index bucket_index, int rank) const;
  /// The buckets that are not frozen, in the order in which a forward pass first needs them.
  std::vector<Index> trained_buckets() const;

  /// Those with an element, or padding, between two positions.
  std::span<const ParamId> tensors_in(Range elements) const;

  /// Empty unless the buckets are units.
  const std::vector<Unit>& units() const { return units_; }
  const Unit& unit_of(Index bucket) const { return units_[unit_buckets_[bucket].unit]; }
  const Partition& partition() const { return partition_; }
  int pooled_units() const { return partition_.pooled_units; }

  Range elements_of(ParamId id) const { return places_[id].elements; }
  /// The numbers of the buckets that hold part of the tensor, or of its padding.
  Range buckets_of(ParamId id) const;
  /// The tensor, cut where its owner changes and into at most `longest` elements.
  std::vector<Piece> pieces_of(ParamId id, Index longest) const {
    return pieces_in(elements_of(id), longest);
  }
  /// The same for all tensors between two positions.
  std::vector<Piece> pieces_in(Range elements, Index longest) const;
  /// Those of one owner, at a cost that does not grow with the rank count.
  std::vector<Piece> pieces_of(ParamId id, Index longest, int owner) const;
  /// Where an element lies when its owner's shards of the segment are put end to end.
  Index offset_in_shards(Index position) const;

  /// Between two multiples of kBlockSize.
  void append_blocks(Range positions, std::vector<Block>& table) const;
  std::vector<Block> blocks() const;
  /// The numbers of the blocks between two multiples of kBlockSize.
  Range blocks_in(Range elements) const {
    return {blocks_before(elements.begin), blocks_before(elements.end)};
  }
  Range blocks_of(ParamId id) const {
    const auto [elements, first] = places_[id];
    return {first, first + ceil_div(elements.end, kBlockSize) - elements.begin / kBlockSize};
  }
  /// Those that are not frozen, which come first.
  Index trained_block_count() const { return trained_blocks_; }
  /// Those in use, in the order of the segments.
  std::vector<const UpdateRule*> rules() const;
  /// The least that an update rule in use declares.
  double largest_gradient() const;

 private:
  struct Place {
    Range elements;
    Index first_block = 0;
  };

  struct UnitBucket {
    Range elements;
    Index unit;
  };

  /// Returns each tensor's.
  std::vector<Index> make_units(Index bucket_elements);
  void add_segment(const std::vector<ParamId>& members, const std::vector<Index>& unit_of_tensor);
  Index close_unit_bucket(Index end, Index unit);
  Index bucket_step() const { return all_ranks() * kBlockSize; }
  Index padded_end(ParamId id) const { return elements_of(id).end + tensors_[id].padding; }
  /// The first of `placed_` that ends, with its padding, after a position.
  std::vector<ParamId>::const_iterator tensor_from(Index position) const;
  Index blocks_before(Index position) const;

  std::vector<TensorPlan> tensors_;
  int ranks_;
  Partition partition_;
  std::vector<Unit> units_;
  std::vector<UnitBucket> unit_buckets_;
  Index bucket_size_ = 0;
  std::vector<Place> places_;
  /// The tensors that have elements, by position.
  std::vector<ParamId> placed_;
  std::vector<Segment> segments_;
  Index block_count_ = 0;
  Index trained_blocks_ = 0;
};

}  // namespace lockstep
