#include "train/batch_feeder.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

BatchFeeder::BatchFeeder(Device& device, Stream& stream, Index most_tokens)
    : on_device_(device.allocate(bytes_of<Token>(2 * most_tokens))),
      ring_(device, stream, on_device_.bytes()) {}

std::span<Token> BatchFeeder::claim_slot(Index count) {
  require(bytes_of<Token>(count) <= on_device_.bytes(), "a batch is larger than was planned for");
  return ring_.claim<Token>(count);
}

const Token* BatchFeeder::send_slot() {
  ring_.send(on_device_.data());
  return on_device_.as<Token>();
}

Batch BatchFeeder::feed(const Windows& windows, Range positions) {
  const Index length = windows.seq_len();
  const Index count = positions.size() * length;
  const std::span<Token> slot = claim_slot(2 * count);
  for (Index row = 0; row < positions.size(); ++row) {
    windows.read(positions.begin + row, slot.subspan(row * length, length),
                 slot.subspan(count + row * length, length));
  }
  const Token* tokens = send_slot();
  return {tokens, tokens + count, positions.size(), length};
}

Batch BatchFeeder::feed(std::span<const Token> tokens) {
  const Index count = std::ssize(tokens);
  std::ranges::copy(tokens, claim_slot(count).begin());
  return {send_slot(), nullptr, 1, count};
}

}  // namespace lockstep
