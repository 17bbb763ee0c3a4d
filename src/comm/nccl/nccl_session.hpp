#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

#include "comm/deadline.hpp"
#include "comm/nccl/collective_order.hpp"
#include "comm/nccl/nccl_api.hpp"
#include "core/cuda/cuda_device.hpp"

namespace lockstep::cuda {

enum class NcclOperation : std::uint8_t {
  none,
  start_up,
  reduce_scatter,
  all_gather,
  all_reduce,
  all_to_all,
  broadcast,
  send_recv,
  shutdown
};

/// An NCCL communicator that cannot hang.
///
/// A collective whose peer has died spins on the GPU for ever, and the host can block behind it in
/// any CUDA call, even a launch. So a watchdog thread polls NCCL's errors, and a beacon that the
/// stream lights for as long as it is inside a collective. On an error, or after the time-out, it
/// fails the device and aborts the communicator, which releases the GPU.
class NcclSession {
 public:
  /// Collective.
  NcclSession(const HostGroup& world, CudaDevice& device);
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession();

  /// `call` takes the communicator, queues a collective on `stream`, and returns NCCL's result.
  template <class Call>
  void run(NcclOperation operation, CudaStream& stream, const Call& call) {
    order_->begin(this, stream);
    light_beacon(operation, stream);
    settle(operation, with_communicator(call));
    light_beacon(NcclOperation::none, stream);
    order_->end(this, stream);
  }

 private:
  /// No call may overlap an abort, or follow one.
  template <class Call>
  ncclResult_t with_communicator(const Call& call) {
    const auto lock = take_turn();
    return call(comm_.load());
  }

  std::unique_lock<std::timed_mutex> take_turn();
  void light_beacon(NcclOperation operation, CudaStream& stream);
  /// Waits until NCCL has done with a call that returned `result`. Only then is its work queued.
  void settle(NcclOperation operation, ncclResult_t result);
  ncclResult_t state() const;
  /// Or else it fails the device.
  bool keeps_to(Deadline& deadline);
  void watch(const std::stop_token& stop);
  bool try_to_finalize() noexcept;
  void abort() noexcept;
  /// Aborts unless it was `finalized`. Either can block inside NCCL, and then ends the process.
  void end(bool finalized) noexcept;

  const HostGroup& world_;
  CudaDevice& device_;
  std::shared_ptr<CollectiveOrder> order_;
  Buffer beacon_;
  std::timed_mutex calling_;
  std::atomic<ncclComm_t> comm_ = nullptr;
  std::jthread watchdog_;
};

}  // namespace lockstep::cuda
