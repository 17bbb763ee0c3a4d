#include "train/data/batch_feeder.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

BatchFeeder::BatchFeeder(Device& device, Stream& stream, Index most_tokens)
    : on_device_(device.allocate(bytes_of<Token>(4 * most_tokens + 1))),
      ring_(device, stream, on_device_.bytes()) {}

std::span<Token> BatchFeeder::claim_slot(Index count) {
  require(bytes_of<Token>(count) <= on_device_.bytes(), "a batch is larger than was planned for");
  return ring_.claim<Token>(count);
}

const Token* BatchFeeder::send_slot() {
  ring_.send(on_device_.data());
  return on_device_.as<Token>();
}

Batch BatchFeeder::feed(const SequenceSeries& series, Range positions) {
  const Index length = series.seq_len();
  const Index count = positions.size() * length;
  const bool is_packed = series.packing() == Packing::documents;
  // Inputs and targets; and if packed, positions and the documents' starts.
  const std::span<Token> slot = claim_slot(is_packed ? 4 * count + 1 : 2 * count);
  for (Index row = 0; row < positions.size(); ++row) {
    const auto part = [&](Index number) {
      return slot.subspan(number * count + row * length, length);
    };
    series.read(positions.begin + row,
                {part(0), part(1), is_packed ? part(2) : std::span<Token>()});
  }
  Documents documents;
  if (is_packed) {
    const std::span<std::int32_t> starts = slot.subspan(3 * count);
    for (std::int32_t row = 0; row < count; ++row) {
      if (slot[2 * count + row] == 0) starts[documents.count++] = row;
    }
    std::ranges::fill(starts.subspan(documents.count), count);
    const Token* on_device = on_device_.as<Token>();
    documents = {on_device + 2 * count, on_device + 3 * count, starts.data(), documents.count};
  }
  const Token* tokens = send_slot();
  return {tokens, tokens + count, positions.size(), length, documents};
}

Batch BatchFeeder::feed(std::span<const Token> tokens) {
  const Index count = std::ssize(tokens);
  std::ranges::copy(tokens, claim_slot(count).begin());
  return {send_slot(), nullptr, 1, count};
}

}  // namespace lockstep
