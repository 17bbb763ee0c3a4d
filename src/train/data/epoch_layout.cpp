#include "train/data/epoch_layout.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "train/data/bin_packing.hpp"

namespace lockstep {
namespace {

Index window_count(const CorpusPart& part) {
  return std::max<Index>(0, part.tokens.size() - 1) / part.seq_len;
}

class AllWindows final : public EpochLayout {
 public:
  explicit AllWindows(CorpusPart part) : part_(std::move(part)) {}

  Index count() const override { return window_count(part_); }
  std::span<const Range> inputs_of(Index sequence) const override {
    window_ = piece_of(part_.tokens, part_.seq_len, sequence);
    return {&window_, 1};
  }
  double padding() const override { return 0; }

 private:
  CorpusPart part_;
  mutable Range window_;
};

/// The corpus is cut into chunks of equally many tokens, and each chunk is laid out by itself. All
/// that is held is the count of sequences in each; a chunk is laid out again whenever it is read.
class ChunkedLayout final : public EpochLayout {
 public:
  ChunkedLayout(CorpusPart part, const HostGroup* world) : part_(std::move(part)) {
    const Index chunks = ceil_div(part_.tokens.size(), chunk_tokens());
    const Index each = ceil_div(chunks, world != nullptr ? world->size() : 1);
    const Range own = piece_of({0, chunks}, each, world != nullptr ? world->rank() : 0);
    std::vector<Index> counts(each);
    Index inputs = 0;
    const auto count_own = [&] {
      for (Index chunk = own.begin; chunk < own.end; ++chunk) {
        lay_out(chunk);
        counts[chunk - own.begin] = bins_.count();
        for (const Range piece : bins_.pieces) inputs += piece.size();
      }
    };
    if (world == nullptr) {
      count_own();
      ends_ = counts;
    } else {
      world->run_and_sync_errors(count_own);
      ends_.resize(each * world->size());
      world->all_gather_bytes(counts.data(), ends_.data(), bytes_of<Index>(each));
      const std::vector<Index> all = world->all_gather(inputs);
      inputs = std::reduce(all.begin(), all.end());
    }
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    if (inputs > 0)
      padding_ = 1 - static_cast<double>(inputs) / static_cast<double>(count() * part_.seq_len);
  }

  Index count() const override { return ends_.empty() ? 0 : ends_.back(); }
  std::span<const Range> inputs_of(Index sequence) const override {
    const Index chunk = std::ranges::upper_bound(ends_, sequence) - ends_.begin();
    const Index first = chunk > 0 ? ends_[chunk - 1] : 0;
    if (chunk != held_chunk_) lay_out(chunk);
    require<Error>(bins_.count() == ends_.at(chunk) - first,
                   "the indexes or masks of {} have changed during the run", part_.corpus->name());
    return bins_.bin(sequence - first);
  }
  double padding() const override { return padding_; }

 private:
  /// The last sequence of a chunk is half empty on average, which wastes 0.4%.
  Index chunk_tokens() const { return 128 * part_.seq_len; }

  void lay_out(Index chunk) const {
    held_chunk_ = -1;
    const Range tokens = piece_of(part_.tokens, chunk_tokens(), chunk);
    if (part_.packing == Packing::documents) {
      find_pieces(tokens);
      packer_.pack(pieces_, part_.seq_len, bins_);
    } else {
      find_windows(tokens);
    }
    held_chunk_ = chunk;
  }

  void find_windows(Range tokens) const {
    bins_.clear();
    for (Index first = tokens.begin; first < tokens.end; first += part_.seq_len) {
      const Range window{first, first + part_.seq_len};
      if (window.end >= part_.tokens.end || !part_.corpus->keeps_any_target_of(window)) continue;
      bins_.pieces.push_back(window);
      bins_.end_bin();
    }
  }

  /// Those that start among `tokens`. A long document is cut at every seq_len from its own start.
  void find_pieces(Range tokens) const {
    const Index seq_len = part_.seq_len;
    const Index horizon = std::min(part_.tokens.end, tokens.end + seq_len + 1);
    part_.corpus->find_document_starts({tokens.begin, horizon}, starts_);
    starts_.front() = std::max(starts_.front(), part_.tokens.begin);
    starts_.push_back(horizon);
    pieces_.clear();
    for (std::size_t next = 1; next < starts_.size(); ++next) {
      // A document's last token is only a target.
      const Range inputs{starts_[next - 1], starts_[next] - 1};
      for (Index number = ceil_div(std::max<Index>(0, tokens.begin - inputs.begin), seq_len);;
           ++number) {
        const Range piece = piece_of(inputs, seq_len, number);
        if (piece.empty() || piece.begin >= tokens.end) break;
        if (part_.corpus->keeps_any_target_of(piece)) pieces_.push_back(piece);
      }
    }
  }

  CorpusPart part_;
  /// By chunk, the count of sequences up to its end.
  std::vector<Index> ends_;
  double padding_ = 0;
  mutable Index held_chunk_ = -1;
  mutable Bins bins_;
  mutable BinPacker packer_;
  mutable std::vector<Index> starts_;
  mutable std::vector<Range> pieces_;
};

}  // namespace

std::shared_ptr<const EpochLayout> all_windows(const CorpusPart& part) {
  return std::make_shared<AllWindows>(part);
}

std::shared_ptr<const EpochLayout> lay_out_epoch(const CorpusPart& part, const HostGroup* world) {
  const bool may_leave_out = std::ranges::any_of(part.corpus->files(), [](const TokenFile& file) {
    return file.layout().shard.content != ShardInfo::Content::text;
  });
  if (part.packing != Packing::documents && !may_leave_out) return all_windows(part);
  return std::make_shared<ChunkedLayout>(part, world);
}

}  // namespace lockstep
