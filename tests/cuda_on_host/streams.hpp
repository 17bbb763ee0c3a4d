#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <utility>

// A stream is a queue of work, none of which runs until the host waits for something. What is not
// ordered by an event therefore really happens out of order.

namespace lockstep::emulation {

/// Returns false to be called again later. It must not block.
using Work = std::function<bool()>;

/// Of a collective, or null for other work. Those of one communicator run in the order in which the
/// process queued them, whatever their streams. The program must order those of different ones.
using CommunicatorId = const void*;

bool is_stream(cudaStream_t stream);
bool is_on_current_gpu(cudaStream_t stream);
cudaError_t enqueue(cudaStream_t stream, CommunicatorId communicator, Work work);

/// For work that ends at once.
template <class Action>
cudaError_t enqueue(cudaStream_t stream, Action action) {
  return enqueue(stream, nullptr, [action = std::move(action)] {
    action();
    return true;
  });
}

/// As a GPU would while its host waits for something else.
void advance_collectives();
/// What freeing memory does first.
cudaError_t wait_for_all_streams();
bool is_any_capturing();

}  // namespace lockstep::emulation
