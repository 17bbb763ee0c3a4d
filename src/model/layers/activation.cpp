#include "model/layers/activation.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

Activation ActivationPool::take(DType dtype, Index rows, Index cols, Index most_rows) {
  require(rows <= most_rows, "a micro-batch of {} tokens exceeds the {} planned for", rows,
          most_rows);
  const Index bytes = most_rows * cols * size_of(dtype);
  auto buffer = std::ranges::find_if(buffers_, [bytes](const auto& candidate) {
    return candidate.use_count() == 1 && candidate->bytes() == bytes;
  });
  if (buffer == buffers_.end()) {
    buffer = buffers_.insert(buffer, std::make_shared<const Buffer>(device_.allocate(bytes)));
  }
  return {{(*buffer)->data(), dtype, rows, cols}, *buffer};
}

Index ActivationPool::bytes() const {
  Index total = 0;
  for (const auto& buffer : buffers_) total += buffer->bytes();
  return total;
}

}  // namespace lockstep
