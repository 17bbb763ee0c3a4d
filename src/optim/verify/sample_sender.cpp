#include "optim/verify/sample_sender.hpp"

#include "comm/activity.hpp"
#include "optim/verify/reference_math.hpp"

namespace lockstep {

std::vector<double> SampleSender::fetch(TensorView view, Index count) {
  constexpr Index kFullMessage = Index{1} << 20;
  const Index bytes = count * size_of(view.dtype);
  if (world_.is_root() && used_ == std::ssize(message_)) {
    message_.clear();
    used_ = 0;
  }
  if (source_ == world_.rank()) {
    message_.resize(message_.size() + bytes);
    if (view.is_given())
      stream_.copy_now(message_.data() + message_.size() - bytes, view.data, bytes);
  } else if (message_.empty() && bytes > 0) {
    Index length = 0;
    world_.receive(source_, &length, sizeof length);
    message_.resize(length);
    world_.receive(source_, message_.data(), length);
  }
  note_progress();
  if (!world_.is_root()) {
    if (std::ssize(message_) >= kFullMessage) flush();
    return {};
  }
  used_ += bytes;
  return reference::decode(std::span(message_).subspan(used_ - bytes, bytes), view.dtype);
}

void SampleSender::flush() {
  const Index length = std::ssize(message_);
  if (length == 0) return;
  world_.send(0, &length, sizeof length);
  world_.send(0, message_.data(), length);
  message_.clear();
}

}  // namespace lockstep
