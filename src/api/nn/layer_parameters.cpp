#include "api/nn/layer_parameters.hpp"

#include "core/host.hpp"
#include "runtime/tensor_checker.hpp"

namespace lockstep::nn {

ParamId OwnParameters::add(std::string name, const Shape& shape, DType dtype,
                           Initializer initializer) {
  check_shape_and_dtype(shape, dtype, name);
  require<MemoryError>(bytes_of<float>(element_count(shape)) <= available_memory(),
                       "a parameter of the shape {} is too large for the host's memory",
                       format_shape(shape));
  parameters_.push_back({.name = std::move(name),
                         .value = Flat{shape, dtype},
                         .grad = Flat{shape},
                         .decay = shape.size() >= 2});
  initializers_.push_back(std::move(initializer));
  return static_cast<ParamId>(parameters_.size() - 1);
}

ParamId OwnParameters::add(Parameter parameter) {
  internals_of(context_).layer_weights().insert(std::get<Tensor>(parameter.value).data);
  parameters_.push_back(std::move(parameter));
  initializers_.emplace_back();
  return static_cast<ParamId>(parameters_.size() - 1);
}

const std::vector<Parameter>& OwnParameters::allocated() {
  for (std::size_t id = 0; id < parameters_.size(); ++id) {
    const Flat* flat = std::get_if<Flat>(&parameters_[id].value);
    if (flat == nullptr) continue;
    std::vector<float> values(element_count(flat->shape));
    initializers_[id](0, values);
    const Tensor value = context_.zeros(flat->shape, flat->dtype);
    context_.write(value, values);
    parameters_[id].grad = context_.zeros(value.shape);
    parameters_[id].value = value;
    initializers_[id] = nullptr;
    internals_of(context_).layer_weights().insert(value.data);
  }
  return parameters_;
}

void OwnParameters::clear() {
  for (const Parameter& parameter : parameters_) {
    if (const Tensor* value = std::get_if<Tensor>(&parameter.value))
      internals_of(context_).layer_weights().extract(value->data);
  }
  parameters_.clear();
  initializers_.clear();
}

const Shape& OwnParameters::shape(ParamId id) const {
  return std::visit([](const auto& value) -> const Shape& { return value.shape; },
                    parameters_[id].value);
}

}  // namespace lockstep::nn
