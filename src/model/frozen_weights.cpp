#include "model/frozen_weights.hpp"

#include "core/error.hpp"

namespace lockstep {

FrozenWeights::FrozenWeights(const Backend& backend, Stream& stream, const ModelSource& source,
                             DType dtype)
    : specs_(source.model().params.specs()), dtype_(dtype) {
  constexpr Index kAtOnce = Index{1} << 20;
  const Buffer floats = backend.device->allocate(bytes_of<float>(kAtOnce));
  const StreamGuard guard(stream);
  std::vector<float> values;
  for (ParamId id = 0; id < std::ssize(specs_); ++id) {
    const Range all{0, specs_[id].size()};
    const Index padding = specs_[id].padding();
    const TensorView weight = flat_view(
        buffers_.emplace_back(backend.device->allocate((all.end + padding) * size_of(dtype)))
            .data(),
        dtype, all.end);
    stream.zero(weight.address_of(all.end), padding * size_of(dtype));
    for (Index index = 0; index < ceil_div(all.end, kAtOnce); ++index) {
      const Range part = piece_of(all, kAtOnce, index);
      values.resize(part.size());
      source.fill(id, part.begin, values, Random(0));
      stream.copy_now(floats.data(), values.data(), bytes_of<float>(part.size()));
      backend.optimizer_ops->convert(flat_view(floats.data(), DType::fp32, part.size()),
                                     weight.elements(part), stream);
    }
  }
}

GradientSlot FrozenWeights::gradient(ParamId id) {
  reject("{} is frozen, and has no gradient", specs_[id].name);
}

}  // namespace lockstep
