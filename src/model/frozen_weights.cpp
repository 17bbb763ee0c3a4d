#include "model/frozen_weights.hpp"

#include "core/error.hpp"

namespace lockstep {

FrozenWeights::FrozenWeights(Device& device, Stream& stream, const ModelSource& source)
    : specs_(source.model().params.specs()) {
  for (ParamId id = 0; id < std::ssize(specs_); ++id) {
    const std::vector<float> values = source.values_of(id, Random(0));
    const Index size = std::ssize(values);
    const Index padding = specs_[id].padding();
    const Buffer& buffer = buffers_.emplace_back(device.allocate(bytes_of<float>(size + padding)));
    stream.zero(buffer.as<float>() + size, bytes_of<float>(padding));
    stream.copy_now(buffer.data(), values.data(), bytes_of<float>(size));
  }
}

GradientSlot FrozenWeights::gradient(ParamId id) {
  reject("{} is frozen, and has no gradient", specs_[id].name);
}

}  // namespace lockstep
