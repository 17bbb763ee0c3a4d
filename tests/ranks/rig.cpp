#include "ranks/rig.hpp"

#include <algorithm>

namespace lockstep::test {

RuntimeOptions hardware(Index threads, TransportChoice transport) {
  return {.device = on_gpu() ? DeviceChoice::cuda : DeviceChoice::cpu,
          .transport = on_gpu() ? TransportChoice::automatic : transport,
          .threads = threads,
          .timeout = world().timeout(),
          .share_gpu = true};
}

std::shared_ptr<Communicator> communicator_for(HostTransport transport) {
  if (on_gpu()) return {&runtime().communicator(), [](Communicator* /*shared*/) {}};
  return make_host_communicator(world(), transport, ignore);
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

void TappedOps::update(const UpdateArgs& args, Stream& stream) {
  on_update ? on_update(args, stream) : real.update(args, stream);
}

StepOptions test_options() { return {.bucket_elements = 1, .check_every = 1}; }

Rig::Rig(const std::vector<ParamSpec>& tensors, const StepOptions& options,
         std::optional<float> first_weight, HostTransport transport)
    : communicator(transport),
      optimizer({world(), *backend.device, *stream, communicator, ops}, tensors, options) {
  optimizer.load_weights([&](ParamId id) {
    const Index size = tensors[id].size();
    const Values values = first_weight ? Values(size, *first_weight) : random_values(size, id);
    return std::vector<float>(values.begin(), values.end());
  });
}

void Rig::add_gradient(ParamId id, const Values& values) {
  const GradientSlot slot = optimizer.gradient(id);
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
  optimizer.begin_micro_batch(MicroBatch::last);
  for (ParamId id = optimizer.layout().tensor_count() - 1; id >= 0; --id) {
    add_gradient(id, gradients[id]);
    optimizer.finish_gradient(id);
  }
  const StepResult result = step();
  uploads.clear();
  return result;
}

Values Rig::state(Quantity quantity, ParamId id) const {
  const std::vector<float> on_root = optimizer.state().collect(quantity, id);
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
  const AdamState& held = optimizer.state();
  for (ParamId id = 0; id < optimizer.layout().tensor_count(); ++id) append(optimizer.weight(id));
  for (Index bucket = 0; bucket < optimizer.layout().bucket_count(); ++bucket) {
    for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v}) {
      append(held.view(quantity, held.held(bucket)));
    }
  }
  append(flat_view(held.update_counts().data(), DType::fp64, held.update_counts().size()));
  return bits + std::to_string(counters().updates);
}

}  // namespace lockstep::test
