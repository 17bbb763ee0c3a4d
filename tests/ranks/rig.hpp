#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/host_communicator.hpp"
#include "comm/mpi/mpi_group.hpp"
#include "comm/tcp/tcp_group.hpp"
#include "doctor/trial.hpp"
#include "optim/step_engine.hpp"
#include "optim/store/whole_tensors.hpp"
#include "runtime/runtime.hpp"
#include "support/device.hpp"
#include "support/files.hpp"
#include "support/values.hpp"

namespace lockstep::test {

/// For the ranks of mpirun, on loopback.
Rendezvous rendezvous();
HostGroup& world();
inline int rank() { return world().rank(); }
inline int ranks() { return world().size(); }

/// A new job of all ranks, over MPI or, if LOCKSTEP_TEST_TCP is set, over TCP. Collective.
std::unique_ptr<HostGroup> make_job(const StallPolicy& policy = {});
World make_world(const WorldOptions& options);

inline void ignore(const std::string& /*notice*/) {}
/// For the device under test.
WorldOptions hardware(Index threads = 1, TransportChoice transport = TransportChoice::automatic);
/// One that all tests share.
const World& shared_world();
inline const Runtime& runtime() { return runtime_of(shared_world()); }
/// The same, since NCCL takes seconds to start.
Communicator& shared_communicator();
/// A new one on the CPU, and the shared one on a GPU.
std::shared_ptr<Communicator> communicator_for(HostTransport transport);

/// Rank 0's new folder, on all ranks. Its constructor and its destructor are collective.
class SharedFolder {
 public:
  SharedFolder() : path_(world().broadcast(own_.path())) {}
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() { MPI_Barrier(MPI_COMM_WORLD); }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  TempFolder own_;
  std::string path_;
};

/// Runs `work` in a world of the first `count` ranks, while the others wait. Collective.
void on_first_ranks(int count, const std::function<void(const World&)>& work,
                    const WorldOptions& options = hardware());

/// Passes every collective on, unless a test has put something else in its place.
class TappedCommunicator final : public Communicator {
 public:
  using Tap = std::function<void(TensorView, Stream&)>;

  explicit TappedCommunicator(HostTransport transport) : real(communicator_for(transport)) {}

  Buffer allocate(Index bytes) override { return real->allocate(bytes); }
  void reduce_scatter(TensorView data, Stream& stream) override;
  void all_gather(TensorView data, Stream& stream) override;
  void all_reduce(TensorView data, Stream& stream) override { real->all_reduce(data, stream); }
  void all_to_all(TensorView data, TensorView received, Stream& stream) override {
    real->all_to_all(data, received, stream);
  }
  void broadcast(TensorView data, int root, Stream& stream) override {
    real->broadcast(data, root, stream);
  }
  void send_recv(std::span<const Transfer> sends, std::span<const Transfer> receives,
                 Stream& stream) override {
    real->send_recv(sends, receives, stream);
  }
  std::string transport() const override { return real->transport(); }
  Index staging_bytes() const override { return real->staging_bytes(); }

  std::shared_ptr<Communicator> real;
  Tap on_reduce_scatter;
  Tap on_all_gather;
};

/// The same for some of the kernels.
class TappedOps final : public OptimizerOps {
 public:
  explicit TappedOps(OptimizerOps& ops) : real(ops) {}

  void analyse(const AnalyseArgs& args, Stream& stream) override { real.analyse(args, stream); }
  void fold(const FoldArgs& args, Stream& stream) override { real.fold(args, stream); }
  void sum_by_tensor(const TensorSquaresArgs& args, Stream& stream) override {
    real.sum_by_tensor(args, stream);
  }
  void checksum(const ChecksumArgs& args, Stream& stream) override { real.checksum(args, stream); }
  void add_small_batch(const SmallBatchArgs& args, Stream& stream) override {
    real.add_small_batch(args, stream);
  }
  void decide(const DecideArgs& args, Stream& stream) override;
  void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients,
                     Stream& stream) override {
    on_prepare_adamw ? on_prepare_adamw(plan, coefficients, stream)
                     : real.prepare_adamw(plan, coefficients, stream);
  }
  void adamw(const AdamWArgs& args, Stream& stream) override;
  void muon_momentum(const MuonMomentumArgs& args, Stream& stream) override {
    on_muon_momentum ? on_muon_momentum(args, stream) : real.muon_momentum(args, stream);
  }
  void normalize(const NormalizeArgs& args, Stream& stream) override {
    on_normalize ? on_normalize(args, stream) : real.normalize(args, stream);
  }
  void newton_schulz(const NewtonSchulzArgs& args, Stream& stream) override {
    on_newton_schulz ? on_newton_schulz(args, stream) : real.newton_schulz(args, stream);
  }
  void muon_update(const MuonUpdateArgs& args, Stream& stream) override {
    on_muon_update ? on_muon_update(args, stream) : real.muon_update(args, stream);
  }
  void convert(TensorView from, TensorView to, Stream& stream) override {
    real.convert(from, to, stream);
  }
  void copy_blocks(const CopyBlocksArgs& args, Stream& stream) override {
    on_copy_blocks ? on_copy_blocks(args, stream) : real.copy_blocks(args, stream);
  }
  void accumulate(const AccumulateArgs& args, Stream& stream) override {
    on_accumulate ? on_accumulate(args, stream) : real.accumulate(args, stream);
  }
  void divide(TensorView values, float divisor, Stream& stream) override {
    real.divide(values, divisor, stream);
  }
  void store(const StoreArgs& args, Stream& stream) override { real.store(args, stream); }

  OptimizerOps& real;
  std::function<void(DecideArgs, Stream&)> on_decide;
  std::function<void(UpdatePlan, UpdateCoefficients*, Stream&)> on_prepare_adamw;
  std::function<void(AdamWArgs, Stream&)> on_adamw;
  std::function<void(MuonMomentumArgs, Stream&)> on_muon_momentum;
  std::function<void(NormalizeArgs, Stream&)> on_normalize;
  std::function<void(NewtonSchulzArgs, Stream&)> on_newton_schulz;
  std::function<void(MuonUpdateArgs, Stream&)> on_muon_update;
  std::function<void(CopyBlocksArgs, Stream&)> on_copy_blocks;
  std::function<void(AccumulateArgs, Stream&)> on_accumulate;
};

/// Checks every step, and has the smallest buckets, so that small models have several.
Options test_options();

/// Unless they name a stage, or cannot go with that one.
Options at_stage_under_test(Options options);

struct Setting {
  DType weight_dtype = DType::fp32;
  DType gradient_dtype = DType::fp32;
  /// Weights and gradients lie in arrays of their own, as a caller's do.
  bool callers = false;
  /// Or else they start random, but the same on all ranks.
  std::optional<float> first_weight{};
  HostTransport transport{};
  bool master = true;
  /// Or else AdamW, as the options have it.
  const UpdateRule* rule = nullptr;
  /// Or else the device's.
  std::optional<WorkSizes> sizes{};
};

enum class MicroBatch : bool { more_follow, last };

/// An optimizer with all it runs on, driven as the trainer drives it: a tensor whose gradient is
/// not written has none. Its compute stream is asynchronous on the CPU too.
class Rig {
 public:
  Rig(const std::vector<ParamSpec>& tensors, const Options& options, const Setting& setting = {});

  void begin_micro_batch(MicroBatch position) { position_ = position; }
  TensorView weight(ParamId id);
  GradientSlot gradient(ParamId id);
  void finish_gradient(ParamId id);
  /// Says which tensors have no gradient, as must be done before a step.
  void end_backward();
  /// Returns its ticket.
  Index launch_step(const StepOptions& options = {});

  /// Adds to a gradient through the kernels that backward would use, without waiting.
  void add_gradient(ParamId id, const Values& values);
  void set_tally(Index micro_batch, LossTally tally) const;
  StepResult step() { return optimizer.results()->read(launch_step()); }
  /// A step on one gradient for each tensor, from this rank.
  StepResult step(const std::vector<Values>& gradients);

  /// In pinned memory, which kernels can read with no wait for a copy. It lasts until the end of
  /// the next step that is given its gradients.
  TensorView upload(DType dtype, const Values& values);
  /// Once the compute stream has done all its work.
  Values read(TensorView view) const { return Trial(*backend.device, *stream).read(view); }

  Values weights(ParamId id) { return read(weight(id)); }
  /// A whole tensor, on every rank. Collective.
  Values state(std::string_view name, ParamId id);
  /// This rank's weights, masters, moments and update counts, to compare bit for bit.
  std::string local_bits();
  StepCounters counters() const { return optimizer.counts().counters(); }

  const Backend& backend = runtime().backend();
  std::vector<Buffer> uploads;
  std::unique_ptr<Stream> own_stream = on_gpu() ? nullptr : backend.device->create_stream();
  Stream* stream = on_gpu() ? &runtime().stream() : own_stream.get();
  TappedCommunicator communicator;
  TappedOps ops{*backend.optimizer_ops};
  Trial callers_memory{*backend.device, *stream};
  StepEngine optimizer;

 private:
  ParamLayout lay_out(const std::vector<ParamSpec>& tensors, const Options& options,
                      const Setting& setting);

  std::vector<bool> written_;
  MicroBatch position_ = MicroBatch::last;
};

}  // namespace lockstep::test
