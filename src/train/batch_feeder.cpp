#include "train/batch_feeder.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

BatchFeeder::BatchFeeder(Device& device, Stream& stream, Index most_tokens)
    : stream_(stream), on_device_(device.allocate(bytes_of<Token>(2 * most_tokens))) {
  for (Slot& slot : slots_)
    slot = {device.allocate_pinned(on_device_.bytes()), device.create_event()};
}

std::span<Token> BatchFeeder::claim_slot(Index count) {
  require(bytes_of<Token>(count) <= on_device_.bytes(), "a batch is larger than was planned for");
  current_ = (current_ + 1) % slots_.size();
  slots_[current_].copied->synchronize();
  return {slots_[current_].tokens.as<Token>(), static_cast<std::size_t>(count)};
}

const Token* BatchFeeder::send_slot(Index count) {
  stream_.copy(on_device_.data(), slots_[current_].tokens.data(), bytes_of<Token>(count));
  stream_.record(*slots_[current_].copied);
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
  const Token* tokens = send_slot(2 * count);
  return {tokens, tokens + count, positions.size(), length};
}

Batch BatchFeeder::feed(std::span<const Token> tokens) {
  const Index count = std::ssize(tokens);
  std::ranges::copy(tokens, claim_slot(count).begin());
  return {send_slot(count), nullptr, 1, count};
}

}  // namespace lockstep
