#pragma once

#include <vector>

#include "core/index.hpp"
#include "core/parameters.hpp"
#include "kernels/step_types.hpp"

namespace lockstep {

/// A run of one tensor's elements that one rank owns.
struct Piece {
  ParamId tensor;
  /// In the flat array.
  Range elements;
  int owner;
};

/// Where each tensor lies in one flat array, and which rank owns what. It allocates none of it.
///
/// Tensors follow each other in order, each starting on a block. The array is cut into buckets of
/// equal size, without regard to tensors, and each bucket into one shard per rank. The last bucket
/// is shorter, and padded to a whole number of blocks per rank. So a block's number, and with it
/// the order in which the norm is summed, depends on neither the rank count nor the bucket size.
class ParamLayout {
 public:
  ParamLayout(std::vector<ParamSpec> tensors, int ranks, Index bucket_elements);

  const std::vector<ParamSpec>& tensors() const { return tensors_; }
  ParamId tensor_count() const { return static_cast<ParamId>(tensors_.size()); }
  int ranks() const { return ranks_; }
  Index parameter_count() const { return parameter_count_; }
  /// Elements in the flat array, with all padding.
  Index size() const { return size_; }
  /// Blocks that hold part of a tensor. They come first.
  Index used_blocks() const { return used_blocks_; }
  Index bucket_count() const { return ceil_div(size_, bucket_size_); }

  Range elements_of(ParamId id) const { return elements_[id]; }
  Range bucket(Index index) const { return piece_of({0, size_}, bucket_size_, index); }
  Range shard(Index bucket_index, int rank) const;
  /// The indices of the buckets that hold part of the tensor.
  Range buckets_of(ParamId id) const;

  /// The tensor, cut where its owner changes and into at most `longest` elements.
  std::vector<Piece> pieces_of(ParamId id, Index longest) const;
  /// Where an element lies when its owner's shards are put end to end.
  Index offset_in_shards(Index element) const;

  /// One entry for every block of the array.
  std::vector<Block> blocks() const;

 private:
  std::vector<ParamSpec> tensors_;
  std::vector<Range> elements_;
  int ranks_;
  Index parameter_count_ = 0;
  Index used_blocks_ = 0;
  Index size_ = 0;
  Index bucket_size_ = 0;
};

}  // namespace lockstep
