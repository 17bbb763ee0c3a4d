#include "model/param_list.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace lockstep {

ParamId ParamList::declare(std::string name, Shape shape, Init init) {
  const bool decay = shape.size() >= 2;
  specs_.push_back(
      {.name = std::move(name), .shape = std::move(shape), .decay = decay, .unit = unit_});
  inits_.push_back(init);
  return static_cast<ParamId>(specs_.size() - 1);
}

ParamId ParamList::declare_hidden_matrix(std::string name, Shape shape, Init init) {
  const ParamId id = declare(std::move(name), std::move(shape), init);
  specs_.back().is_hidden_matrix = true;
  return id;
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
  return order;
}

void ParamList::fill_fresh(ParamId id, Index first, std::span<float> values,
                           const Random& random) const {
  const Init init = inits_[id];
  std::ranges::fill(values, 0.0F);
  if (init.deviation > 0) random.fork(specs_[id].name).fill_normal(values, init.deviation, first);
  for (float& value : values) value += init.mean;
}

}  // namespace lockstep
