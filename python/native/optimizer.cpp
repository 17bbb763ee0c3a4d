#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "arrays.hpp"
#include "bindings.hpp"
#include "held.hpp"
#include "lockstep/checkpoints.hpp"
#include "lockstep/sharded_adamw.hpp"

namespace lockstep::python {
namespace {

using namespace nb::literals;
namespace fs = std::filesystem;

/// With the arrays that it uses, which end after it.
struct Trained {
  std::vector<Array> weights;
  /// By parameter.
  std::vector<Array> lent;
  std::optional<int> gpu;
  ShardedAdamW optimizer;
  /// Python may be interrupted as soon as a step returns, and must still learn of it.
  Index steps = 0;
  /// That this rank has ended in this step.
  Index micro_batches = 0;
};
using Optimizer = Held<Trained>;

/// A name, a value, an array of its gradient's type, a group, and whether it is frozen.
using Entry = std::tuple<std::string, Array, Array, std::string, bool>;

void start(Optimizer* self, const Held<World>& world, const std::vector<Entry>& entries,
           const Options& options, bool master) {
  std::vector<Parameter> parameters;
  std::vector<Array> weights;
  parameters.reserve(entries.size());
  for (const auto& [name, value, like_gradient, group, frozen] : entries) {
    parameters.push_back({.name = name,
                          .value = tensor_of(weights.emplace_back(value)),
                          .grad = Lent{tensor_of(like_gradient).dtype},
                          .group = group,
                          .master = master,
                          .frozen = frozen});
  }
  const std::optional<int> gpu = world->context().gpu();
  ShardedAdamW optimizer = without_gil([&] { return ShardedAdamW(*world, parameters, options); });
  std::construct_at(
      self,
      std::make_unique<Trained>(Trained{std::move(weights), std::vector<Array>(entries.size()), gpu,
                                        std::move(optimizer)}),
      gpu && world->size() > 1 ? Ending::collective : Ending::local);
}

void lend(const Optimizer& self, ParamId id, const Array& gradient) {
  const Tensor tensor = tensor_of(gradient);
  if (!self->lent.at(id).is_valid()) self->lent[id] = gradient;  // A second one is refused.
  without_gil([&] { self->optimizer.lend_gradient(id, tensor); });
}

std::vector<ParamId> reclaim(const Optimizer& self) {
  std::vector<ParamId> ids = without_gil([&] { return self->optimizer.reclaim_gradients(); });
  for (const ParamId id : ids) self->lent[id] = {};
  return ids;
}

void end_micro_batch(const Optimizer& self) {
  without_gil([&] { self->optimizer.end_micro_batch(); });
  ++self->micro_batches;
  std::ranges::fill(self->lent, Array());
}

StepReport step(const Optimizer& self, std::optional<Index> count, bool skip, bool stop,
                std::optional<double> max_norm) {
  StepReport report = without_gil([&] {
    return self->optimizer.step({.count = count, .skip = skip, .stop = stop, .max_norm = max_norm});
  });
  ++self->steps;
  self->micro_batches = 0;
  std::ranges::fill(self->lent, Array());
  return report;
}

ExportedFloats read_replica(const Optimizer& self, Quantity quantity, ParamId id) {
  return export_floats(without_gil([&] { return self->optimizer.read_replica(quantity, id); }));
}

ExportedFloats read(const Optimizer& self, Quantity quantity, ParamId id) {
  return export_floats(without_gil([&] { return self->optimizer.read(quantity, id); }));
}

void write(const Optimizer& self, Quantity quantity, ParamId id, const HostFloats& values) {
  without_gil([&] { self->optimizer.write(quantity, id, {values.data(), values.size()}); });
}

nb::tuple tuple_of(const Loaded& loaded) {
  return nb::make_tuple(bytes_from(loaded.extra), loaded.changes);
}

/// A member of ShardedAdamW as one of Optimizer.
template <class Result, class... Args>
auto delegate(Result (ShardedAdamW::*member)(Args...)) {
  return
      [member](const Optimizer& self, Args... args) { return (self->optimizer.*member)(args...); };
}

void bind_options(nb::module_& module) {
  const auto make_group = [](Group* self, const std::string& name, const AdamW& all) {
    std::construct_at(self, Group{name, all.lr, all.beta1, all.beta2, all.eps, all.weight_decay,
                                  all.amsgrad, all.maximize});
  };
  const auto use_muon = [](Group& self, double momentum, bool nesterov, bool matches_adamw) {
    self.rule = Rule::muon;
    self.momentum = momentum;
    self.nesterov = nesterov;
    self.muon_scaling = matches_adamw ? MuonScaling::match_rms_adamw : MuonScaling::original;
  };
  nb::class_<Group>(module, "Group").def("__init__", make_group).def("use_muon", use_muon);
  nb::enum_<Reduction>(module, "Reduction")
      .value("scatter", Reduction::scatter)
      .value("ordered", Reduction::ordered);
  nb::enum_<DType>(module, "MomentDType").value("fp32", DType::fp32).value("bf16", DType::bf16);

  nb::class_<LossScaling>(module, "LossScaling")
      .def(nb::init<double, bool, Index, double, double>(), "initial"_a, "dynamic"_a,
           "growth_interval"_a, "floor"_a, "ceiling"_a);
  nb::class_<AdamW>(module, "AdamW")
      .def(nb::init<double, double, double, double, double, bool, bool>());

  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("adamw", &Options::adamw)
      .def_rw("groups", &Options::groups)
      .def_rw("max_norm", &Options::max_norm)
      .def_rw("noise_scale", &Options::noise_scale)
      .def_rw("skip_spikes", &Options::skip_spikes)
      .def_rw("loss_scaling", &Options::loss_scaling)
      .def_rw("sharded", &Options::sharded)
      .def_rw("zero", &Options::zero)
      .def_rw("reduction", &Options::reduction)
      .def_rw("micro_batches", &Options::micro_batches)
      .def_rw("sum_micro_batches", &Options::sum_micro_batches)
      .def_rw("moment_dtype", &Options::moment_dtype)
      .def_rw("bucket_size", &Options::bucket_size, nb::for_setter(nb::arg().none()))
      .def_rw("overlap", &Options::overlap)
      .def_rw("check_every", &Options::check_every, nb::for_setter(nb::arg().none()))
      .def_rw("compare_every", &Options::compare_every);

  nb::enum_<Quantity>(module, "Quantity")
      .value("master", Quantity::master)
      .value("m", Quantity::m)
      .value("v", Quantity::v)
      .value("v_max", Quantity::v_max)
      .value("momentum", Quantity::momentum);
}

void bind_checkpoints(nb::module_& module) {
  using Self = Held<Checkpoints>;
  const auto open = [](Self* self, const Held<World>& world, const fs::path& folder, Index keep) {
    std::construct_at(self, std::make_unique<Checkpoints>(*world, folder, keep));
  };
  const auto resume = [](const Self& self, const Optimizer& into) -> nb::object {
    const auto resumed = without_gil([&] { return self->resume(into->optimizer); });
    if (!resumed) return nb::none();
    return nb::make_tuple(resumed->step, tuple_of(*resumed));
  };
  const auto save = [](const Self& self, const Optimizer& from, Index step, const nb::bytes& extra,
                       bool in_background) {
    const std::string_view bytes = view_of(extra);
    without_gil([&] {
      if (!in_background) return self->save(from->optimizer, step, bytes);
      self->save_in_background(from->optimizer, step, bytes);
    });
  };
  nb::class_<Self>(module, "Checkpoints")
      .def("__init__", open, WithoutGil())
      .def("resume", resume)
      .def(
          "wait", [](const Self& self) { self->wait(); }, WithoutGil())
      .def(
          "set_keep_every", [](const Self& self, Index period) { self->set_keep_every(period); },
          WithoutGil())
      .def("save", save);
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  const auto loss_scale = [](const Optimizer& self) {
    return export_scalar(self->optimizer.loss_scale(), self->gpu, nb::find(self));
  };
  const auto update_counts = [](const Optimizer& self) { return self->optimizer.update_counts(); };
  const auto set_counts = [](const Optimizer& self, std::uint64_t steps,
                             const std::vector<std::uint64_t>& updates) {
    self->optimizer.set_counts(steps, updates);
  };
  const auto take_state = [](const Optimizer& self, const Optimizer& earlier,
                             const std::vector<ParamId>& sources) {
    self->optimizer.take_state(earlier->optimizer, sources);
  };
  const auto save = [](const Optimizer& self, const fs::path& path, const nb::bytes& extra) {
    const std::string_view bytes = view_of(extra);
    without_gil([&] { self->optimizer.save(path, bytes); });
  };
  const auto load = [](const Optimizer& self, const fs::path& path) {
    return tuple_of(without_gil([&] { return self->optimizer.load(path); }));
  };

  bind_options(module);
  nb::class_<Optimizer>(module, "Optimizer")
      .def("__init__", start)
      .def("close", &Optimizer::close, WithoutGil())
      .def("lend", lend)
      .def("reclaim", reclaim)
      .def("no_gradient", delegate(&ShardedAdamW::no_gradient), WithoutGil())
      .def("end_micro_batch", end_micro_batch)
      .def("step", step, "count"_a.none(), "skip"_a, "stop"_a, "max_norm"_a.none())
      .def_prop_ro("micro_batches", [](const Optimizer& self) { return self->micro_batches; })
      .def_prop_ro("steps", [](const Optimizer& self) { return self->steps; })
      .def("loss_scale", loss_scale)
      .def("set", delegate(&ShardedAdamW::set), WithoutGil())
      .def("adopt_weight", delegate(&ShardedAdamW::adopt_weight), WithoutGil())
      .def("broadcast_weights", delegate(&ShardedAdamW::broadcast_weights), WithoutGil())
      .def("reset", delegate(&ShardedAdamW::reset), WithoutGil())
      .def("update_counts", update_counts, WithoutGil())
      .def("set_counts", set_counts, WithoutGil())
      .def("take_state", take_state, WithoutGil())
      .def("read", read)
      .def("read_replica", read_replica)
      .def("write", write)
      .def("save", save)
      .def("load", load);
  bind_checkpoints(module);
}

}  // namespace lockstep::python
