#pragma once

#include <memory>
#include <mutex>

#include "core/cuda/cuda_device.hpp"

namespace lockstep::cuda {

/// Makes a GPU run the collectives of different communicators one after the other, in the order
/// that the host queued them. If two GPUs started two in different orders, they could deadlock.
class CollectiveOrder {
 public:
  CollectiveOrder();

  /// The one that all communicators on the current GPU share.
  static std::shared_ptr<CollectiveOrder> of_gpu(int ordinal);

  // Around each collective. Events cannot reach into or out of a capture, where these do nothing.
  void begin(const void* communicator, CudaStream& stream);
  void end(const void* communicator, CudaStream& stream);

 private:
  std::mutex mutex_;
  const void* last_ = nullptr;
  Owned<cudaEvent_t, cudaEventDestroy> last_ended_;
};

}  // namespace lockstep::cuda
