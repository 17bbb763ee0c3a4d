#include "comm/nccl/collective_order.hpp"

#include <map>

namespace lockstep::cuda {

CollectiveOrder::CollectiveOrder() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  last_ended_.reset(event);
}

std::shared_ptr<CollectiveOrder> CollectiveOrder::of_gpu(int ordinal) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<CollectiveOrder>> orders;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<CollectiveOrder> order = orders[ordinal].lock();
  if (!order) orders[ordinal] = order = std::make_shared<CollectiveOrder>();
  return order;
}

void CollectiveOrder::begin(const void* communicator, CudaStream& stream) {
  const std::scoped_lock lock(mutex_);
  if (last_ == communicator || stream.is_capturing()) return;
  // Otherwise two GPUs could start two communicators' kernels in opposite orders, and deadlock.
  check(cudaStreamWaitEvent(stream.handle(), last_ended_.get(), 0), "ordering two collectives");
}

void CollectiveOrder::end(const void* communicator, CudaStream& stream) {
  if (stream.is_capturing()) return;
  const std::scoped_lock lock(mutex_);
  check(cudaEventRecord(last_ended_.get(), stream.handle()), "recording an event");
  last_ = communicator;
}

}  // namespace lockstep::cuda
