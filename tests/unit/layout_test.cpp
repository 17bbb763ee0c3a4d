#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <set>

#include "optim/layout/param_layout.hpp"
#include "optim/rules/adamw.hpp"
#include "optim/verify/check_sample.hpp"

namespace lockstep::test {
namespace {

/// They take turns among so many formats, the third of which is frozen.
std::vector<TensorPlan> tensors_of(const std::vector<Index>& sizes, int formats = 1) {
  std::vector<TensorPlan> tensors;
  for (const Index size : sizes) {
    const Index turn = std::ssize(tensors) % formats;
    tensors.push_back({std::to_string(tensors.size()),
                       {size},
                       {.rule = turn == 2 ? nullptr : &adamw_rule(turn == 0)}});
  }
  return tensors;
}

/// The shards tile each segment, and each rank's lie end to end in its state.
void check_shards(const ParamLayout& layout) {
  Index next = 0;
  for (const auto& [format, elements, buckets] : layout.segments()) {
    std::vector<Index> held(layout.ranks());
    for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) {
      ASSERT_FALSE(layout.blocks_in(layout.bucket(bucket)).empty());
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
    ASSERT_EQ(next, elements.end);
  }
}

/// The pieces tile the tensor, and each lies in a shard of its owner, among tensors of its format.
void check_pieces(const ParamLayout& layout, ParamId id) {
  Index next = layout.elements_of(id).begin;
  Index bucket = layout.buckets_of(id).begin;
  for (const Piece& piece : layout.pieces_of(id, layout.elements_of(id).size() / 3 + 1)) {
    ASSERT_EQ(piece.elements.begin, next);
    ASSERT_TRUE(layout.format_at(next) == layout.tensors()[id].format);
    if (next == layout.bucket(bucket).end) ++bucket;
    ASSERT_LT(bucket, layout.buckets_of(id).end);
    ASSERT_EQ(intersect(piece.elements, layout.shard(bucket, piece.owner)), piece.elements);
    next = piece.elements.end;
  }
  ASSERT_EQ(next, layout.elements_of(id).end);
}

/// The blocks tile the tensors without overlap, each within the shard that claims it.
void check_blocks(const ParamLayout& layout, const std::vector<Index>& sizes) {
  const std::vector<Block> blocks = layout.blocks();
  std::vector<Index> counted(sizes.size());
  Index index = 0;
  Index end = 0;
  for (Index shard = 0; shard < layout.bucket_count() * layout.ranks(); ++shard) {
    const Range elements =
        layout.shard(shard / layout.ranks(), static_cast<int>(shard % layout.ranks()));
    ASSERT_EQ(layout.blocks_in(elements).begin, index);
    for (const Index last = layout.blocks_in(elements).end; index < last; ++index) {
      const Block block = blocks.at(index);
      ASSERT_TRUE(block.position >= std::max(end, elements.begin) && block.position % 16 == 0);
      end = block.position + block.length;
      ASSERT_TRUE(block.length > 0 && block.length <= kBlockSize && end <= elements.end);
      ASSERT_EQ(block.offset, counted[block.tensor]);
      ASSERT_EQ(block.position, layout.elements_of(block.tensor).begin + block.offset);
      ASSERT_EQ(index < layout.trained_block_count(),
                !layout.tensors()[block.tensor].format.frozen());
      counted[block.tensor] += block.length;
    }
  }
  ASSERT_EQ(counted, sizes);
}

void check(const std::vector<Index>& sizes, int ranks, Index bucket_elements, int formats = 1) {
  SCOPED_TRACE(testing::PrintToString(std::tuple(sizes, ranks, bucket_elements, formats)));
  const ParamLayout layout(tensors_of(sizes, formats), ranks, bucket_elements);
  check_shards(layout);
  check_blocks(layout, sizes);
  for (ParamId id = 0; id < layout.tensor_count(); ++id) check_pieces(layout, id);
}

TEST(Layout, UnitsAreBucketsAndKeepTheBlocksOfEqualBuckets) {
  const std::vector<Index> sizes{5000, 3, 0, 9000, 70, 4096, 1, 20000, 130};
  for (const int ranks : {1, 2, 3, 7}) {
    for (const int formats : {1, 3}) {
      std::vector<TensorPlan> tensors = tensors_of(sizes, formats);
      for (Index id = 0; id < 6; ++id) tensors[id].unit = id / 2;
      const ParamLayout by_unit(tensors, ranks, 100, {.replicas = 2, .pooled_units = 2});
      check_shards(by_unit);
      check_blocks(by_unit, sizes);
      EXPECT_EQ(by_unit.units().size(), 5);
      for (ParamId id = 0; id < by_unit.tensor_count(); ++id) {
        check_pieces(by_unit, id);
        EXPECT_EQ(by_unit.buckets_of(id).size(), sizes[id] > 0 ? 1 : 0);
      }
      const auto cut = [](const Block& block) {
        return std::tuple(block.tensor, block.offset, block.length);
      };
      EXPECT_TRUE(
          std::ranges::equal(by_unit.blocks(), ParamLayout(tensors, 5, 1).blocks(), {}, cut, cut));
    }
  }
}

TEST(Layout, EachSampleHasEveryOwnerAndARotationHasEveryElement) {
  const std::vector<Index> sizes{40000, 3, 30000, 0, 17};
  for (const Index budget : {2000, 100'000}) {
    const ParamLayout layout(tensors_of(sizes), 3, 1);
    const CheckSample sample(layout, {.check_bytes = budget});
    std::vector<bool> seen(layout.segments().back().elements.end);
    std::set<ParamId> tensors;
    for (Index number = 0; number < sample.period(); ++number) {
      Index size = 0;
      std::set<int> owners;
      for (const Piece& piece : sample.pieces(number)) {
        std::fill_n(seen.begin() + piece.elements.begin, piece.elements.size(), true);
        size += piece.elements.size();
        owners.insert(piece.owner);
        if (number < 4) tensors.insert(piece.tensor);
      }
      ASSERT_LE(size, sample.size());
      ASSERT_TRUE(number > 0 || owners.size() == 3);
    }
    EXPECT_LE(sample.size() * 4 * (3 + 3), budget);
    EXPECT_EQ(tensors.size(), 4);
    EXPECT_EQ(std::count(seen.begin(), seen.end(), true), 70020);
  }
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
    check(sizes, 1 + static_cast<int>(below(17)), 1 + below(200'000), 1 + trial % 3);

    // What keeps the bits of the norm the same.
    const auto cuts = [&](int ranks, Index bucket_elements) {
      std::vector<std::tuple<ParamId, Index, Index>> all;
      for (const Block& block : ParamLayout(tensors_of(sizes, 3), ranks, bucket_elements).blocks())
        all.emplace_back(block.tensor, block.offset, block.length);
      return all;
    };
    EXPECT_EQ(cuts(1 + static_cast<int>(below(17)), 1 + below(200'000)), cuts(1, 1));
  }
}

TEST(Layout, PaddingHasBucketsAndNoBlocks) {
  const std::vector<Index> sizes{100, kBlockSize, 5000};
  for (const int ranks : {1, 2, 3}) {
    for (const Index padding : {Index{1}, kBlockSize - 100, 7 * kBlockSize}) {
      std::vector<TensorPlan> tensors = tensors_of(sizes);
      tensors.front().padding = tensors.back().padding = padding;
      const ParamLayout layout(tensors, ranks, 1);
      check_blocks(layout, sizes);
      for (ParamId id = 0; id < layout.tensor_count(); ++id) check_pieces(layout, id);
      EXPECT_GE(layout.elements_of(1).begin, 100 + padding);
      EXPECT_GE(layout.bucket(layout.buckets_of(0).end - 1).end, 100 + padding);
      EXPECT_EQ(layout.buckets_of(2).end, layout.bucket_count());
      EXPECT_EQ(std::ssize(layout.trained_buckets()), layout.bucket_count());
    }
  }
}

TEST(Layout, S12OffsetsPassThirtyTwoBits) {
  for (const Index size : {(Index{1} << 31) + 5, (Index{1} << 32) + 5}) {
    for (const int ranks : {1, 3, 8}) {
      check({size, 7}, ranks, Index{1} << 20);
      const ParamLayout layout(tensors_of({size, 7}), ranks, Index{1} << 33);
      EXPECT_EQ(layout.elements_of(1).begin, size - 5 + 16);
    }
  }
}

TEST(Layout, SmallTensorsCostLittlePadding) {
  const ParamLayout layout(tensors_of(std::vector<Index>(10'000, 100)), 2, Index{1} << 20);
  EXPECT_LT(layout.segments().back().elements.end, 1'130'000);
}

TEST(Layout, BucketsOfSeveralFormatsComeInTheOrderOfTheForwardPass) {
  const ParamLayout layout(tensors_of(std::vector<Index>(6, kBlockSize), 3), 1, 1);
  std::vector<ParamId> tensors;
  for (const Index bucket : layout.trained_buckets())
    tensors.push_back(layout.blocks()[layout.blocks_in(layout.bucket(bucket)).begin].tensor);
  EXPECT_THAT(tensors, testing::ElementsAre(0, 1, 3, 4));
}

}  // namespace
}  // namespace lockstep::test
