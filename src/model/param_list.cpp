#include "model/param_list.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

namespace lockstep {

ParamId ParamList::declare(std::string name, Shape shape, Init init) {
  const bool decay = shape.size() >= 2;
  specs_.push_back({.name = std::move(name),
                    .shape = std::move(shape),
                    .decay = decay,
                    .unit = unit_,
                    .frozen = lora_.is_on()});
  inits_.push_back(init);
  return static_cast<ParamId>(specs_.size() - 1);
}

ParamId ParamList::declare_hidden_matrix(std::string name, Shape shape, Init init) {
  const ParamId id = declare(std::move(name), std::move(shape), init);
  specs_.back().is_hidden_matrix = true;
  return id;
}

std::optional<LoraMatrices> ParamList::add_linear(const LinearModule& linear) {
  linears_.push_back(linear);
  if (!lora_.is_on() || !lora_.selects(linear.name)) return std::nullopt;

  const Index inputs = specs_[linear.weight].shape[linear.has_inputs_first ? 0 : 1];
  const Index outputs = specs_[linear.weight].shape[linear.has_inputs_first ? 1 : 0];
  const ParamId a = declare_hidden_matrix(lora_tensor_name(linear.name, 'A'), {lora_.rank, inputs},
                                          {.bound = 1 / std::sqrt(static_cast<double>(inputs))});
  const ParamId b =
      declare_hidden_matrix(lora_tensor_name(linear.name, 'B'), {outputs, lora_.rank}, {});
  specs_[a].frozen = specs_[b].frozen = false;
  return {{a, b, lora_.scale(), declare_dropout(lora_.dropout)}};
}

ParamId ParamList::tie(ParamId id) {
  ++specs_.at(id).uses;
  return id;
}

std::vector<ParamId> ParamList::saved_order() const {
  std::map<std::string, ParamId> first_of_module;
  std::vector<ParamId> places;
  for (const ParamSpec& spec : specs_) {
    const std::string module = spec.name.substr(0, spec.name.rfind('.'));
    places.push_back(first_of_module.try_emplace(module, std::ssize(places)).first->second);
  }
  std::vector<ParamId> order(specs_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](ParamId id) { return std::pair{places[id], id}; });
  std::erase_if(order, [&](ParamId id) { return specs_[id].frozen; });
  return order;
}

void ParamList::fill_fresh(ParamId id, Index first, std::span<float> values,
                           const Random& random) const {
  const Init init = inits_[id];
  const Random own = random.fork(specs_[id].name);
  std::ranges::fill(values, 0.0F);
  if (init.deviation > 0) own.fill_normal(values, init.deviation, first);
  for (Index i = 0; init.bound > 0 && i < std::ssize(values); ++i)
    values[i] = static_cast<float>(init.bound * (2 * own.uniform(first + i) - 1));
  for (float& value : values) value += init.mean;
}

}  // namespace lockstep
