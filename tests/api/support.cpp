#include "api/support.hpp"

#include "io/safetensors.hpp"
#include "support/files.hpp"

namespace lockstep::test {
namespace {

const SafetensorsReader& pytorch_results() {
  static const SafetensorsReader reader(fixture("api/pytorch.safetensors"));
  return reader;
}

Values widened(const std::vector<float>& values) { return {values.begin(), values.end()}; }

}  // namespace

Values values_in(const Tensor& tensor) { return widened(context().download(tensor)); }

Tensor tensor_of(const Values& values, DType dtype) {
  Tensor tensor = context().zeros({std::ssize(values)}, dtype);
  fill(tensor, values);
  return tensor;
}

void fill(const Tensor& tensor, const Values& values) { context().write(tensor, floats(values)); }

Parameter callers(const std::string& name, const Values& values, DType dtype,
                  DType gradient_dtype) {
  return {name, tensor_of(values, dtype), tensor_of(Values(values.size(), kNan), gradient_dtype)};
}

Values state_of(const ShardedAdamW& optimizer, Quantity quantity, ParamId id) {
  std::vector<float> values = optimizer.read(quantity, id);
  values.resize(world().all_gather(values.size()).front());
  world().broadcast_bytes(values.data(), bytes_of<float>(std::ssize(values)));
  return widened(values);
}

Values from_pytorch(const std::string& name) { return widened(pytorch_results().read(name)); }
bool pytorch_has(const std::string& name) { return pytorch_results().entries().contains(name); }

}  // namespace lockstep::test
