#include "cuda_on_host/streams.hpp"

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "core/stopwatch.hpp"
#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"

namespace lockstep::emulation {
namespace {

struct Queue {
  std::deque<Work> waiting;
  Index done = 0;
};

/// "The first `count` pieces of work of `queue` are done."
struct Milestone {
  std::shared_ptr<Queue> queue;
  Index count = 0;

  bool is_reached() const { return !queue || queue->done >= count; }

  /// Runs what is needed for it, and no more.
  bool try_to_reach() const {
    while (!is_reached()) {
      if (!queue->waiting.front()()) return false;
      queue->waiting.pop_front();
      ++queue->done;
    }
    return true;
  }
};

/// For each stream of a capture, how much of its work is known to come before some point.
using History = std::map<cudaStream_t, Index>;

}  // namespace
}  // namespace lockstep::emulation

using namespace lockstep;
using namespace lockstep::emulation;

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers name these.

/// Work in the order that it was captured, which is one legal order to replay it in.
struct CUgraph_st {
  std::vector<std::pair<CommunicatorId, Work>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::shared_ptr<CUgraph_st> capture;
  History history;
  int ordinal = current_ordinal();

  Milestone tail() const { return {queue, queue->done + std::ssize(queue->waiting)}; }
  void wait_for(const Milestone& milestone) const {
    if (!milestone.is_reached())
      queue->waiting.emplace_back([milestone] { return milestone.try_to_reach(); });
  }
};

struct CUevent_st {
  bool timed;
  int ordinal = current_ordinal();
  Milestone milestone{};
  std::shared_ptr<std::chrono::steady_clock::time_point> time{};
  /// If it was last recorded in a capture.
  std::shared_ptr<CUgraph_st> capture{};
  History history{};
};

namespace lockstep::emulation {
namespace {

struct Scheduler {
  /// Oldest first.
  std::vector<std::unique_ptr<CUstream_st>> streams;
  Milestone last_collective;
  CommunicatorId last_communicator = nullptr;
};

Scheduler& scheduler() {
  static Scheduler instance;
  return instance;
}

cudaError_t host_waits_for(const Milestone& goal) {
  ++counts().waits;
  if (goal.is_reached()) return cudaSuccess;
  if (stream_order() >= 0 && stream_order() < std::ssize(scheduler().streams)) {
    // Its collectives may be waiting for a peer that is waiting for this host.
    constexpr double kPatience = 2;
    const Milestone favoured = scheduler().streams[stream_order()]->tail();
    for (const Stopwatch waited; !favoured.try_to_reach() && waited.seconds() < kPatience;)
      std::this_thread::yield();
  }
  while (!goal.try_to_reach()) std::this_thread::yield();
  unmap_all();
  return cudaSuccess;
}

void follow_last_collective(cudaStream_t stream, CommunicatorId communicator) {
  const Milestone last = scheduler().last_collective;
  if (std::exchange(scheduler().last_communicator, communicator) == communicator)
    return stream->wait_for(last);
  stream->queue->waiting.emplace_back([last] {
    if (!last.is_reached()) die("collectives of two communicators, with no order between them");
    return true;
  });
}

}  // namespace

bool is_stream(cudaStream_t stream) {
  return std::ranges::count(scheduler().streams, stream, &std::unique_ptr<CUstream_st>::get) > 0;
}

bool is_on_current_gpu(cudaStream_t stream) {
  return !is_stream(stream) || stream->ordinal == current_ordinal();
}

cudaError_t enqueue(cudaStream_t stream, CommunicatorId communicator, Work work) {
  if (!is_stream(stream)) die("work on the default stream, or on one that was destroyed");
  if (stream->capture) {
    stream->capture->nodes.emplace_back(communicator, std::move(work));
    ++stream->history[stream];
    return cudaSuccess;
  }
  if (communicator != nullptr) follow_last_collective(stream, communicator);
  stream->queue->waiting.push_back(std::move(work));
  if (communicator != nullptr) scheduler().last_collective = stream->tail();
  if (stream_order() < 0) stream->tail().try_to_reach();
  return cudaSuccess;
}

void advance_collectives() {
  scheduler().last_collective.try_to_reach();
  unmap_all();
}

bool is_any_capturing() {
  return std::ranges::any_of(scheduler().streams,
                             [](const auto& stream) { return stream->capture != nullptr; });
}

cudaError_t wait_for_all_streams() {
  if (is_any_capturing()) return cudaErrorStreamCaptureUnsupported;
  for (const auto& stream : scheduler().streams) host_waits_for(stream->tail());
  return cudaSuccess;
}

}  // namespace lockstep::emulation

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  if (flags != cudaStreamNonBlocking) die("a stream that synchronizes with the default one");
  *pStream = scheduler().streams.emplace_back(std::make_unique<CUstream_st>()).get();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  host_waits_for(stream->tail());
  std::erase_if(scheduler().streams, [stream](const auto& live) { return live.get() == stream; });
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return stream->capture ? cudaErrorStreamCaptureUnsupported : host_waits_for(stream->tail());
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  return enqueue(stream, [=] { fn(userData); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (!is_stream(stream)) die("an event on the default stream, or on one that was destroyed");
  if (event->ordinal != stream->ordinal) return cudaErrorInvalidResourceHandle;
  *event = {.timed = event->timed,
            .ordinal = event->ordinal,
            .capture = stream->capture,
            .history = stream->history};
  if (stream->capture) return cudaSuccess;
  if (event->timed) {
    event->time = std::make_shared<std::chrono::steady_clock::time_point>();
    enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  }
  event->milestone = stream->tail();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return event->capture ? cudaErrorCapturedEvent : host_waits_for(event->milestone);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  if (!start->milestone.is_reached() || !end->milestone.is_reached()) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (!event->capture) {
    if (stream->capture && event->milestone.queue) return cudaErrorStreamCaptureIsolation;
    stream->wait_for(event->milestone);
    return cudaSuccess;
  }
  const auto is_in_its_capture = [&](const auto& live) { return live->capture == event->capture; };
  if (std::ranges::none_of(scheduler().streams, is_in_its_capture)) return cudaErrorInvalidValue;
  stream->capture = event->capture;
  for (const auto& [source, count] : event->history)
    stream->history[source] = std::max(stream->history[source], count);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  if (!is_stream(stream)) die("the default stream, or one that was destroyed");
  *pCaptureStatus = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream->capture) return cudaErrorIllegalState;
  stream->capture = std::make_shared<CUgraph_st>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  const std::shared_ptr<CUgraph_st> graph = stream->capture;
  if (!graph) return cudaErrorIllegalState;
  Index joined = 0;
  for (const auto& [source, count] : stream->history) joined += count;
  for (const auto& member : scheduler().streams) {
    if (member->capture != graph) continue;
    member->capture = nullptr;
    member->history.clear();
  }
  if (joined != std::ssize(graph->nodes)) return cudaErrorStreamCaptureUnjoined;
  *pGraph = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *pGraphExec = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  for (const auto& [communicator, work] : graphExec->nodes) enqueue(stream, communicator, work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  delete graphExec;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
