#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/host_communicator.hpp"
#include "kernels/backend.hpp"
#include "optim/sharded_adamw.hpp"
#include "support/values.hpp"

namespace lockstep::test {

World& world();
inline int rank() { return world().rank(); }
inline int ranks() { return world().size(); }

/// Holds a stream up, to expose whoever fails to wait for it.
void delay(Stream& stream);

/// Passes every collective on, unless a test has put something else in its place.
class TappedCommunicator final : public Communicator {
 public:
  using Tap = std::function<void(TensorView, Stream&)>;

  explicit TappedCommunicator(HostTransport transport);

  Buffer allocate(Index bytes) override { return real->allocate(bytes); }
  void reduce_scatter(TensorView data, Stream& stream) override;
  void all_gather(TensorView data, Stream& stream) override;
  void all_reduce(TensorView data, Stream& stream) override { real->all_reduce(data, stream); }
  std::string transport() const override { return real->transport(); }
  Index staging_bytes() const override { return real->staging_bytes(); }

  std::unique_ptr<Communicator> real;
  Tap on_reduce_scatter;
  Tap on_all_gather;
};

/// The same for the decision and the update.
class TappedOps final : public OptimizerOps {
 public:
  explicit TappedOps(OptimizerOps& ops) : real(ops) {}

  void analyse(const AnalyseArgs& args, Stream& stream) override { real.analyse(args, stream); }
  void decide(const DecideArgs& args, Stream& stream) override;
  void update(const UpdateArgs& args, Stream& stream) override;
  void convert(TensorView from, TensorView to, Stream& stream) override {
    real.convert(from, to, stream);
  }

  OptimizerOps& real;
  std::function<void(DecideArgs, Stream&)> on_decide;
  std::function<void(UpdateArgs, Stream&)> on_update;
};

/// Checks every step, and has the smallest buckets, so that small models have several.
StepOptions test_options();

/// An optimizer with all it runs on. Its computing stream is asynchronous, as a GPU's is.
class Rig {
 public:
  /// The weights start as `first_weight`, or else random but the same on all ranks.
  Rig(const std::vector<ParamSpec>& tensors, const StepOptions& options,
      std::optional<float> first_weight = std::nullopt, HostTransport transport = {});

  /// Adds to a gradient through the kernels that backward would use, without waiting.
  void add_gradient(ParamId id, const Values& values);
  void set_tally(Index micro_batch, LossTally tally) const;
  StepResult step() { return optimizer.step().get(); }
  /// A step on one gradient for each tensor, from this rank.
  StepResult step(const std::vector<Values>& gradients);

  Values weights(ParamId id);
  /// A whole tensor, on every rank. Collective.
  Values state(Quantity quantity, ParamId id) const;
  /// This rank's weights, masters, moments and update counts, to compare bit for bit.
  std::string local_bits();
  StepCounters counters() const { return optimizer.state().counters().download(*stream).front(); }

  Backend backend = make_cpu_backend(1);
  std::vector<HostTensor> uploads;
  std::unique_ptr<Stream> stream = backend.device->create_stream();
  TappedCommunicator communicator;
  TappedOps ops{*backend.optimizer_ops};
  ShardedAdamW optimizer;
};

}  // namespace lockstep::test
