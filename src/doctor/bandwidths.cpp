#include "doctor/bandwidths.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "doctor/trial.hpp"

namespace lockstep::doctor {
namespace {

double median_seconds(const StepContext& context, const std::function<void()>& transfer) {
  constexpr int kRounds = 5;
  const auto timer = context.device.create_timer();
  std::vector<double> times;
  for (int round = 0; round < kRounds; ++round) {
    context.world.barrier();
    transfer();  // Warms up, lines the ranks up, and keeps the launch of the next off the clock.
    timer->start(context.stream);
    transfer();
    timer->stop(context.stream);
    timer->await();
    times.push_back(std::ranges::max(context.world.all_gather(timer->seconds())));
  }
  std::ranges::sort(times);
  return times[kRounds / 2];
}

}  // namespace

double matmul_rate(const StepContext& context, ModelOps& ops, DType dtype, Index bytes) {
  const Index edge = round_up(std::llround(std::sqrt(static_cast<double>(bytes)) / 10) + 1, 48);
  Trial trial(context.device, context.stream);
  const TensorView operand = trial.random(dtype, edge, edge);
  const MatmulArgs args{
      .a = operand, .b = operand, .transpose_b = true, .c = trial.blank(dtype, edge, edge)};
  return 2 * std::pow(edge, 3) / median_seconds(context, [&] { ops.matmul(args, context.stream); });
}

std::vector<Timing> time_transfers(const StepContext& context, Index bytes) {
  const int ranks = context.world.size();
  Communicator& communicator = context.communicator;
  Stream& stream = context.stream;
  bytes = round_up(bytes, bytes_of<float>(kBlockSize * ranks));
  const Buffer first = communicator.allocate(bytes);
  const Buffer second = communicator.allocate(bytes);
  const Buffer pinned = context.device.allocate_pinned(context.device.free_memory() ? bytes : 0);
  const StreamGuard guard(stream);
  const TensorView data = first.view(DType::fp32);
  stream.zero(data.data, bytes);

  std::vector<Timing> timings;
  const auto time = [&](const char* name, Index size, const std::function<void()>& transfer) {
    timings.push_back({name, size, median_seconds(context, transfer)});
  };
  time("copy", bytes, [&] { stream.copy(second.data(), data.data, bytes); });
  if (pinned.bytes() > 0) {
    time("copy to the host", bytes, [&] { stream.copy(pinned.data(), data.data, bytes); });
    time("copy from the host", bytes, [&] { stream.copy(data.data, pinned.data(), bytes); });
  }
  if (ranks == 1) return timings;

  time("reduce-scatter", bytes, [&] { communicator.reduce_scatter(data, stream); });
  time("all-gather", bytes, [&] { communicator.all_gather(data, stream); });
  time("all-reduce", bytes, [&] { communicator.all_reduce(data, stream); });
  time("all-to-all", bytes,
       [&] { communicator.all_to_all(data, second.view(DType::fp32), stream); });
  time("broadcast", bytes, [&] { communicator.broadcast(data, 0, stream); });
  const TensorView tiny = data.elements({0, ranks});
  time("tiny all-reduce", tiny.bytes(), [&] { communicator.all_reduce(tiny, stream); });
  return timings;
}

}  // namespace lockstep::doctor
