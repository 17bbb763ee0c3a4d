#include <gmock/gmock.h>

#include <random>

#include "optim/param_layout.hpp"
#include "support/files.hpp"

namespace lockstep::test {
namespace {

std::vector<ParamSpec> tensors_of(const std::vector<Index>& sizes) {
  std::vector<ParamSpec> tensors;
  tensors.reserve(sizes.size());
  for (const Index size : sizes) tensors.push_back({std::to_string(tensors.size()), {size}});
  return tensors;
}

/// The shards tile the array in whole blocks, and each rank's lie end to end in its state.
void check_shards(const ParamLayout& layout) {
  Index next = 0;
  std::vector<Index> held(layout.ranks());
  for (Index bucket = 0; bucket < layout.bucket_count(); ++bucket) {
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      const Range shard = layout.shard(bucket, rank);
      ASSERT_EQ(shard.begin, next);
      ASSERT_EQ(shard.size() * layout.ranks(), layout.bucket(bucket).size());
      ASSERT_EQ(shard.size() % kBlockSize, 0);
      ASSERT_EQ(layout.offset_in_shards(shard.begin), held[rank]);
      held[rank] += shard.size();
      ASSERT_EQ(layout.offset_in_shards(shard.end - 1), held[rank] - 1);
      next = shard.end;
    }
  }
  ASSERT_EQ(next, layout.size());
  ASSERT_LT(layout.size() / kBlockSize - layout.used_blocks(), layout.ranks());
}

/// The pieces tile the tensor, and each lies in a shard of its owner.
void check_pieces(const ParamLayout& layout, ParamId id) {
  Index next = layout.elements_of(id).begin;
  for (const Piece& piece : layout.pieces_of(id, layout.size() / 3 + 1)) {
    ASSERT_EQ(piece.elements.begin, next);
    const Index bucket = next / layout.bucket(0).size();
    ASSERT_TRUE(bucket >= layout.buckets_of(id).begin && bucket < layout.buckets_of(id).end);
    ASSERT_EQ(intersect(piece.elements, layout.shard(bucket, piece.owner)), piece.elements);
    next = piece.elements.end;
  }
  ASSERT_EQ(next, layout.elements_of(id).end);
}

void check(const std::vector<Index>& sizes, int ranks, Index bucket_elements) {
  SCOPED_TRACE(testing::PrintToString(std::tuple(sizes, ranks, bucket_elements)));
  const ParamLayout layout(tensors_of(sizes), ranks, bucket_elements);
  check_shards(layout);

  std::vector<Index> counted(sizes.size());
  const std::vector<Block> blocks = layout.blocks();
  ASSERT_EQ(std::ssize(blocks) * kBlockSize, layout.size());
  for (Index index = 0; index < std::ssize(blocks); ++index) {
    const Block block = blocks[index];
    ASSERT_EQ(block.length > 0, index < layout.used_blocks());
    if (block.length == 0) continue;
    ASSERT_EQ(index * kBlockSize, layout.elements_of(block.tensor).begin + counted[block.tensor]);
    counted[block.tensor] += block.length;
  }
  ASSERT_EQ(counted, sizes);
  for (ParamId id = 0; id < layout.tensor_count(); ++id) check_pieces(layout, id);
}

TEST(Layout, S16EachElementHasOneOwnerAtEverySizeAndRankCount) {
  for (int ranks = 1; ranks <= 17; ++ranks) {
    check({}, ranks, 1);
    for (Index size = 0; size <= 300; ++size) check({size}, ranks, 1);
    for (const Index blocks : {1, 2, ranks, ranks + 1, 2 * ranks}) {
      for (const Index off : {-1, 0, 1}) check({0, blocks * kBlockSize + off, 0, 5}, ranks, 1);
    }
  }
}

TEST(Layout, RandomModelsKeepEveryProperty) {
  std::mt19937 engine(2024);
  const auto below = [&](Index limit) { return static_cast<Index>(engine() % limit); };
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<Index> sizes(below(12));
    for (Index& size : sizes) size = below(Index{1} << below(18));
    check(sizes, 1 + static_cast<int>(below(17)), 1 + below(200'000));
  }
}

TEST(Layout, S12OffsetsPassThirtyTwoBits) {
  for (const Index size : {(Index{1} << 31) + 5, (Index{1} << 32) + 5}) {
    for (const int ranks : {1, 3, 8}) {
      check({size, 7}, ranks, Index{1} << 20);
      const ParamLayout layout(tensors_of({size, 7}), ranks, Index{1} << 33);
      EXPECT_EQ(layout.elements_of(1).begin, size - 5 + kBlockSize);
      EXPECT_EQ(layout.parameter_count(), size + 7);
    }
  }
}

TEST(Layout, S2OneNameTwiceIsRefused) {
  EXPECT_THAT(rejection_of([] { ParamLayout({{"w", {4}}, {"w", {4}}}, 1, 1); }),
              testing::HasSubstr("two tensors are named w"));
}

}  // namespace
}  // namespace lockstep::test
