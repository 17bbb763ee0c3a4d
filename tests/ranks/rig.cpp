#include "ranks/rig.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/environment.hpp"
#include "optim/layout/lay_out.hpp"
#include "optim/rules/adamw.hpp"

namespace lockstep::test {
namespace {

bool tests_tcp() { return !environment("LOCKSTEP_TEST_TCP").empty(); }

}  // namespace

Rendezvous rendezvous() {
  const std::shared_ptr<HostGroup> all = make_mpi_group();
  return {.rank = all->rank(), .size = all->size(), .all_gather = [all](const std::string& own) {
            return all->all_gather(own);
          }};
}

std::unique_ptr<HostGroup> make_job(const StallPolicy& policy) {
  return tests_tcp() ? make_tcp_group(rendezvous(), policy)
                     : make_mpi_group(MPI_COMM_WORLD, policy);
}

World make_world(const WorldOptions& options) {
  return tests_tcp() ? World(rendezvous(), options) : World(MPI_COMM_WORLD, options);
}

WorldOptions hardware(Index threads, TransportChoice transport) {
  return {.device = on_gpu() ? DeviceChoice::cuda : DeviceChoice::cpu,
          .threads = threads,
          .transport = on_gpu() ? TransportChoice::automatic : transport,
          .timeout = world().timeout(),
          .share_gpu = true,
          .notify = ignore};
}

std::shared_ptr<Communicator> communicator_for(HostTransport transport) {
  if (on_gpu()) return {&shared_communicator(), [](Communicator* /*shared*/) {}};
  return make_host_communicator(world(), transport, ignore);
}

void on_first_ranks(int count, const std::function<void(const World&)>& work,
                    const WorldOptions& options) {
  MPI_Comm some = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank() < count ? 0 : MPI_UNDEFINED, rank(), &some);
  if (some != MPI_COMM_NULL) {
    work(World(some, options));
    MPI_Comm_free(&some);
  }
  world().barrier();
}

void TappedCommunicator::reduce_scatter(TensorView data, Stream& stream) {
  on_reduce_scatter ? on_reduce_scatter(data, stream) : real->reduce_scatter(data, stream);
}

void TappedCommunicator::all_gather(TensorView data, Stream& stream) {
  on_all_gather ? on_all_gather(data, stream) : real->all_gather(data, stream);
}

void TappedOps::decide(const DecideArgs& args, Stream& stream) {
  on_decide ? on_decide(args, stream) : real.decide(args, stream);
}

void TappedOps::adamw(const AdamWArgs& args, Stream& stream) {
  on_adamw ? on_adamw(args, stream) : real.adamw(args, stream);
}

Options test_options() { return {.bucket_size = 1, .check_every = 1}; }

Options at_stage_under_test(Options options) {
  if (options.zero || !options.sharded || options.reduction == Reduction::allreduce ||
      zero_under_test() < 2)
    return options;
  options.zero = zero_under_test();
  // These tests write their gradients in any order. Those of zero_test.cpp take turns in the pools.
  options.pooled_units = 100;
  return options;
}

ParamLayout Rig::lay_out(const std::vector<ParamSpec>& tensors, const Options& options,
                         const Setting& setting) {
  const Owner owner = setting.callers ? Owner::caller : Owner::optimizer;
  const Format format{.weight_dtype = setting.weight_dtype,
                      .gradient_dtype = setting.gradient_dtype,
                      .master = setting.master && setting.weight_dtype != DType::fp32,
                      .rule = setting.rule != nullptr
                                  ? setting.rule
                                  : &adamw_rule(options.adamw.amsgrad, options.moment_dtype),
                      .weights = owner,
                      .gradients = owner};
  std::vector<TensorPlan> plans;
  for (const ParamSpec& spec : tensors) {
    const auto array = [&](DType dtype) {
      return setting.callers ? callers_memory.blank(dtype, 1, spec.size()).data : nullptr;
    };
    plans.push_back({spec.name,
                     spec.shape,
                     format,
                     {.decays = spec.decay},
                     spec.uses,
                     array(setting.weight_dtype),
                     array(setting.gradient_dtype),
                     0,
                     spec.unit});
  }
  return lockstep::lay_out(plans, options, ranks(), setting.sizes.value_or(backend.sizes));
}

Rig::Rig(const std::vector<ParamSpec>& tensors, const Options& options, const Setting& setting)
    : communicator(setting.transport),
      optimizer({world(), *backend.device, *stream, communicator, ops, backend.sizes},
                lay_out(tensors, at_stage_under_test(options), setting),
                at_stage_under_test(options)),
      written_(tensors.size()) {
  for (ParamId id = 0; id < std::ssize(tensors); ++id) {
    const Index size = tensors[id].size();
    const Values values =
        setting.first_weight ? Values(size, *setting.first_weight) : random_values(size, id);
    write_whole(optimizer.settled_state(), "master", id,
                std::vector<float>(values.begin(), values.end()));
  }
}

TensorView Rig::weight(ParamId id) {
  optimizer.acquire_weight(id);
  optimizer.release_weight(id);
  return optimizer.weights(id);
}

GradientSlot Rig::gradient(ParamId id) {
  optimizer.acquire_gradient(id);
  const GradientSlot slot{optimizer.gradients(id), written_[id]};
  written_[id] = true;
  return slot;
}

void Rig::finish_gradient(ParamId id) {
  if (position_ == MicroBatch::last) optimizer.finish_gradient(id);
}

void Rig::end_backward() {
  for (ParamId id = 0; id < std::ssize(written_); ++id) {
    if (!written_[id]) optimizer.no_gradient(id);
    written_[id] = false;
  }
}

Index Rig::launch_step(const StepOptions& options) {
  end_backward();
  return optimizer.step(options);
}

void Rig::add_gradient(ParamId id, const Values& values) {
  const GradientSlot slot = gradient(id);
  backend.model_ops->sum_rows(upload(DType::fp32, values), slot, *stream);
}

TensorView Rig::upload(DType dtype, const Values& values) {
  const std::vector<std::byte> bytes = encode(values, dtype);
  const Buffer& buffer = uploads.emplace_back(backend.device->allocate_pinned(std::ssize(bytes)));
  std::ranges::copy(bytes, buffer.as<std::byte>());
  return buffer.view(dtype);
}

void Rig::set_tally(Index micro_batch, LossTally tally) const {
  stream->copy_now(optimizer.tally(micro_batch), &tally, sizeof tally);
}

StepResult Rig::step(const std::vector<Values>& gradients) {
  begin_micro_batch(MicroBatch::last);
  for (ParamId id = optimizer.layout().tensor_count() - 1; id >= 0; --id) {
    add_gradient(id, gradients[id]);
    finish_gradient(id);
  }
  const StepResult result = step();
  uploads.clear();
  return result;
}

Values Rig::state(std::string_view name, ParamId id) {
  const std::vector<float> on_root = read_whole(optimizer.settled_state(), name, id);
  const std::string own(reinterpret_cast<const char*>(on_root.data()),
                        on_root.size() * sizeof(float));
  std::string bytes = world().all_gather(own).front();
  return values_of(flat_view(bytes.data(), DType::fp32, std::ssize(bytes) / 4));
}

std::string Rig::local_bits() {
  std::string bits;
  const auto append = [&](TensorView view) {
    const std::vector<char> bytes = download(*stream, view.as<char>(), view.bytes());
    bits.append(bytes.begin(), bytes.end());
  };
  const StateView& held = optimizer.settled_state();
  for (ParamId id = 0; id < optimizer.layout().tensor_count(); ++id) {
    append(weight(id));
    for (const Piece& piece : optimizer.layout().pieces_of(id, Index{1} << 20)) {
      if (!held.holds(rank(), piece)) continue;
      for (const NamedState& state : state_of(optimizer.layout(), id))
        append(held.view(state, piece.elements));
    }
  }
  append(flat_view(held.counts().update_counts_on_device(), DType::fp64,
                   optimizer.layout().tensor_count()));
  return bits + std::to_string(counters().updates);
}

}  // namespace lockstep::test
