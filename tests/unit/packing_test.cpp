#include <gmock/gmock.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/cuda/document_runs.hpp"
#include "support/files.hpp"
#include "support/token_files.hpp"
#include "train/data/mixture.hpp"

namespace lockstep::test {
namespace {

/// Each token's id is its place.
std::shared_ptr<const Corpus> corpus_of(const TempFolder& folder, const Ids& lengths) {
  Ids ids(std::reduce(lengths.begin(), lengths.end()));
  Ids documents(lengths.size() + 1);
  std::iota(ids.begin(), ids.end(), 0);
  std::iota(documents.begin(), documents.end(), 0);
  folder.write("a.idx", megatron_index(4, 4, lengths, documents));
  return std::make_shared<const Corpus>(std::vector{folder.write("a.bin", little_endian(ids, 4))},
                                        ids.size());
}

Ids lengths_between(Index least, Index most, Index count) {
  Ids lengths(count);
  for (Index i = 0; i < count; ++i)
    lengths[i] = least + static_cast<Index>(Random(most).bits(i) % (most - least + 1));
  return lengths;
}

Sequences packed(const std::shared_ptr<const Corpus>& corpus, Index seq_len) {
  const CorpusPart part{corpus, {0, corpus->size()}, seq_len, Packing::documents};
  return Sequences(part, Random(1), lay_out_epoch(part, nullptr));
}

TEST(Packing, AnEpochHasEachTargetOnceAndCutsOnlyWhatIsTooLong) {
  for (const auto& [seq_len, longest] :
       {std::pair<Index, Index>(1, 3), {7, 30}, {16, 2100}, {1500, 900}}) {
    const TempFolder folder;
    const Ids lengths = lengths_between(0, longest, longest > 1000 ? 20 : 600);
    // By input, its position; or -1 for a document's last token.
    std::vector<Index> expected;
    for (const Index length : lengths) {
      for (Index i = 0; i < length; ++i) expected.push_back(i + 1 < length ? i % seq_len : -1);
    }
    const Sequences sequences = packed(corpus_of(folder, lengths), seq_len);
    std::vector<Index> found(expected.size(), -1);
    std::vector<Token> inputs(seq_len);
    std::vector<Token> targets(seq_len);
    std::vector<std::int32_t> positions(seq_len);
    for (Index number = 0; number < sequences.count(); ++number) {
      sequences.read(sequences.count() + number, {inputs, targets, positions});
      for (Index i = 0; i < seq_len && targets[i] != kIgnoredTarget; ++i) {
        ASSERT_TRUE(targets[i] == inputs[i] + 1 && found[inputs[i]] == -1);
        ASSERT_TRUE(positions[i] == 0 || inputs[i] == inputs[i - 1] + 1);
        found[inputs[i]] = positions[i];
      }
    }
    EXPECT_EQ(found, expected) << seq_len;
  }
}

TEST(Packing, WastesUnderThreePercentOnShortDocuments) {
  for (const auto& [seq_len, least, most] :
       {std::array<Index, 3>{128, 20, 60}, {256, 30, 150}, {512, 56, 72}, {2048, 40, 600}}) {
    const TempFolder folder;
    const Ids lengths = lengths_between(least, most, 3000);
    const Sequences sequences = packed(corpus_of(folder, lengths), seq_len);
    const auto inputs = static_cast<double>(sequences.corpus().size() - std::ssize(lengths));
    EXPECT_DOUBLE_EQ(sequences.padding(),
                     1 - inputs / static_cast<double>(sequences.count() * seq_len));
    EXPECT_LT(sequences.padding(), 0.03) << seq_len;
  }
}

TEST(Packing, OfTheFirstFormatNeverChanges) {
  const TempFolder folder;
  const CorpusPart part{corpus_of(folder, {4, 7, 3, 12, 5, 2, 6}), {0, 39}, 8, Packing::documents};
  const auto layout = lay_out_epoch(part, nullptr);
  std::vector<std::vector<Index>> starts(layout->count());
  for (Index number = 0; number < layout->count(); ++number) {
    for (const Range inputs : layout->inputs_of(number)) starts[number].push_back(inputs.begin);
  }
  EXPECT_EQ(starts, (std::vector<std::vector<Index>>{{14}, {4, 11}, {33, 0}, {26, 31, 22}}));
}

TEST(Packing, RunsForCudnnCoverAllDocumentsAndOutgrowNoUnpackedBatch) {
  for (const Index seq_len : {100, 300, 1000, 8192}) {
    const Index rows = 3 * seq_len;
    std::vector<std::int32_t> starts{0};
    for (Index i = 0; starts.back() < rows; ++i) {
      const auto length = static_cast<Index>(std::pow(seq_len, Random(2).uniform(i)));
      starts.push_back(static_cast<std::int32_t>(std::min(starts.back() + length, rows)));
    }
    const std::vector<cuda::RunShape> shapes = cuda::run_shapes(rows, seq_len);
    Index done = 0;
    cuda::for_each_run(
        {.host_starts = starts.data(), .count = std::ssize(starts) - 1}, shapes,
        [&](std::size_t number, Range run) {
          const auto [documents, longest] = shapes[number];
          ASSERT_TRUE(run.begin == done && run.size() <= documents && documents * longest <= rows);
          for (; done < run.end; ++done) EXPECT_LE(starts[done + 1] - starts[done], longest);
        });
    EXPECT_EQ(done + 1, starts.size());
  }
}

TEST(Mixture, KeepsEachShareWithinASequenceInAnyOrderOfReadingAndAcrossAResume) {
  const TempFolder folder;
  const Sequences source = packed(corpus_of(folder, {9, 9}), 4);
  for (const std::vector<double>& weights :
       {std::vector{0.7, 0.3}, {1, 1, 1}, {1000, 0, 1, std::numbers::sqrt2, 37.1, 3, 3}}) {
    const Mixture mixture(std::vector(weights.size(), source), weights);
    const double total = std::reduce(weights.begin(), weights.end());
    std::vector<Index> counts(weights.size());
    std::vector<std::pair<Index, Index>> order;
    for (Index position = 0; position < 10'000; ++position) {
      const auto [from, own] = mixture.locate(position);
      order.emplace_back(from - mixture.sources().data(), own);
      ASSERT_EQ(own, counts[order.back().first]++);
      for (std::size_t i = 0; i < weights.size(); ++i)
        ASSERT_LT(std::abs(static_cast<double>(counts[i]) -
                           weights[i] / total * static_cast<double>(position + 1)),
                  1);
    }
    Mixture resumed(mixture.sources(), weights);
    resumed.start_at(777, mixture.places_at(777));
    for (const Index position : {9999, 777, 4096, 8191, 4095, 778}) {
      const auto [from, own] = resumed.locate(position);
      EXPECT_EQ(std::pair(from - resumed.sources().data(), own), order[position]);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
