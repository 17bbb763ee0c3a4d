// How a model of public layers hands its parameters to an optimizer of ZeRO-2 or ZeRO-3.

#include <map>
#include <utility>

#include "api/nn/layer_core.hpp"
#include "runtime/optimizer_internals.hpp"

namespace lockstep::nn {
namespace {

/// All of a model's parameters, each once, and which of them each built-in layer uses.
class Census {
 public:
  explicit Census(const Layer& model) { visit(model, "", 0, true); }

  std::vector<Parameter> parameters;
  std::vector<Initializer> initializers;
  std::vector<std::pair<LayerCore*, std::vector<std::size_t>>> users;

 private:
  // NOLINTNEXTLINE(misc-no-recursion): containers nest
  void visit(const Layer& layer, const std::string& prefix, Index unit, bool is_outermost) {
    if (const auto* layers = Internals::layers_in(layer)) {
      for (Index index = 0; index < std::ssize(*layers); ++index)
        visit(*(*layers)[index], fmt::format("{}{}.", prefix, index), is_outermost ? index : unit,
              false);
    } else if (LayerCore* core = Internals::core_of(layer)) {
      require<UsageError>(!core->is_attached(), "layer {} is attached to an optimizer already",
                          prefix);
      std::vector<std::size_t> used;
      for (ParamId id = 0; const Parameter& parameter : core->own().declared())
        used.push_back(add(layer, parameter, core->own().initializer(id++), prefix, unit));
      users.emplace_back(core, std::move(used));
    } else {
      for (const Parameter& parameter : layer.parameters()) add(layer, parameter, {}, prefix, unit);
    }
  }

  std::size_t add(const Layer& layer, Parameter parameter, Initializer initializer,
                  const std::string& prefix, Index unit) {
    const bool is_built_in = Internals::core_of(layer) != nullptr;
    parameter.name = prefix + parameter.name;
    parameter.unit = unit;
    if (const Tensor* value = std::get_if<Tensor>(&parameter.value)) {
      const auto [first, is_new] = by_address_.emplace(value->data, parameters.size());
      if (!is_new && value->data != nullptr) {
        Parameter& original = parameters[first->second];
        require<TensorError>(std::holds_alternative<Flat>(original.value) == is_built_in,
                             "{} and {} are tied, but only one is of a built-in layer",
                             original.name, parameter.name);
        original.uses += parameter.uses;
        return first->second;
      }
      const Tensor tensor = *value;
      initializer = reader_of(layer.context(), tensor);
      if (is_built_in) {
        parameter.value = Flat{tensor.shape, tensor.dtype};
        parameter.grad = Flat{tensor.shape};
      }
    }
    require<TensorError>(initializer != nullptr,
                         "{} has no values, since its layer has made it Flat", parameter.name);
    parameters.push_back(std::move(parameter));
    initializers.push_back(std::move(initializer));
    return parameters.size() - 1;
  }

  static Initializer reader_of(const Context& context, const Tensor& tensor) {
    return [context, tensor](Index first, std::span<float> values) {
      const Tensor part{.data = matrix_view(tensor).address_of(first),
                        .dtype = tensor.dtype,
                        .shape = {std::ssize(values)},
                        .memory = tensor.memory};
      std::ranges::copy(context.download(part), values.begin());
    };
  }

  std::map<const void*, std::size_t> by_address_;
};

}  // namespace

std::vector<Parameter> Layer::sharded_parameters() const { return Census(*this).parameters; }

void Layer::attach(ShardedAdamW& optimizer) const {
  require<OptionError>(detail::OptimizerInternals{optimizer}.zero_stage() >= 2,
                       "attach() is for `zero` 2 and 3; below those, use parameters()");
  const Census census(*this);
  std::vector<ParamId> ids;
  std::map<ParamId, const Initializer*> initializers;
  for (const Parameter& parameter : census.parameters) {
    ids.push_back(optimizer.id_of(parameter.name));
    initializers[ids.back()] = &census.initializers[ids.size() - 1];
  }
  optimizer.initialize([&](ParamId id, Index first, std::span<float> values) {
    require<MismatchError>(initializers.contains(id),
                           "parameter {} of the optimizer is not the model's", id);
    (*initializers.at(id))(first, values);
  });
  for (const auto& [core, used] : census.users) {
    std::vector<AttachedParameters::Entry> entries;
    for (const std::size_t index : used)
      entries.push_back({ids[index], std::get<Flat>(census.parameters[index].value).shape});
    core->attach(std::make_unique<AttachedParameters>(optimizer, std::move(entries)));
  }
}

}  // namespace lockstep::nn
