#include "lockstep/context.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>

#include "core/device_array.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "runtime/context_state.hpp"
#include "runtime/placement.hpp"
#include "runtime/tensor_checker.hpp"

namespace lockstep {
namespace {

Index bytes_for(const Shape& shape, DType dtype) {
  require<TensorError>(dtype <= DType::int32, "there is no type number {}",
                       static_cast<int>(dtype));
  return element_count(shape) * size_of(dtype);
}

Tensor tensor_in(std::shared_ptr<const Buffer> memory, Shape shape, DType dtype) {
  const Index size = element_count(shape);
  void* data = memory->data();
  return {.data = data,
          .dtype = dtype,
          .shape = std::move(shape),
          .capacity = size,
          .memory = std::move(memory)};
}

}  // namespace

Index size_class(Index size) {
  const auto power = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(size)));
  return round_up(size, std::max<Index>(1, power / 4));
}

void print_notice(const std::string& text) {
  static_cast<void>(std::fprintf(stderr, "lockstep: %s\n", text.c_str()));
}

std::shared_ptr<const Buffer> ContextState::borrow_bytes(Index bytes) {
  constexpr Index kUnit = 256;
  const Index units = size_class(ceil_div(bytes, kUnit));
  return pool_.take(DType::fp32, units, kUnit / size_of(DType::fp32), units).memory;
}

void ContextState::enable_fast_paths(DType dtype) const {
  for (const std::string& finding : model_ops().enable_fast_paths(dtype, stream()))
    notify_(finding);
}

Context make_cpu_context(int threads, KernelOptions options) {
  // These are for a GPU alone.
  options.tf32 = false;
  options.deterministic_attention = true;
  return detail::Access::context(std::make_shared<ContextState>(make_cpu_backend(threads, options),
                                                                threads, options, print_notice));
}

Context make_gpu_context(int ordinal, const KernelOptions& options, const Notify& notify) {
  return detail::Access::context(std::make_shared<ContextState>(
      cuda::make_backend(ordinal, options, notify), 1, options, notify));
}

Context Context::cpu(Index threads) {
  require_thread_count(threads);
  return make_cpu_context(threads > 0 ? static_cast<int>(threads) : threads_when_alone());
}

Context Context::cuda(int gpu) {
  const cuda::GpuSurvey survey = cuda::survey_gpus();
  require<DeviceError>(!survey.gpus.empty(), "there is no GPU: {}", survey.obstacle);
  require<DeviceError>(gpu >= 0 && gpu < std::ssize(survey.gpus),
                       "there is no GPU {} among the {} that this process sees", gpu,
                       survey.gpus.size());
  return make_gpu_context(gpu, {}, print_notice);
}

std::optional<int> Context::gpu() const { return state_->device().ordinal(); }
Index Context::threads() const { return state_->threads(); }

GpuStream Context::stream() const {
  require<DeviceError>(gpu().has_value(), "a context on the CPU has no CUDA stream");
  return cuda::native_stream(state_->stream());
}

void Context::use_stream(GpuStream stream) const {
  require<DeviceError>(gpu().has_value(), "a context on the CPU cannot use a CUDA stream");
  const DeviceScope scope(state_->device());
  cuda::adopt_stream(state_->stream(), stream);
}

void Context::synchronize() const {
  const DeviceScope scope(state_->device());
  state_->stream().synchronize();
}

Tensor Context::zeros(Shape shape, DType dtype) const {
  const DeviceScope scope(state_->device());
  auto memory = std::make_shared<const Buffer>(state_->device().allocate(bytes_for(shape, dtype)));
  state_->stream().zero(memory->data(), memory->bytes());
  return tensor_in(std::move(memory), std::move(shape), dtype);
}

Tensor Context::empty(Shape shape, DType dtype) const {
  const DeviceScope scope(state_->device());
  auto memory = state_->borrow_bytes(bytes_for(shape, dtype));
  return tensor_in(std::move(memory), std::move(shape), dtype);
}

Tensor Context::upload(std::span<const float> values, Shape shape, DType dtype) const {
  require<MismatchError>(element_count(shape) == std::ssize(values),
                         "{} values do not have the shape {}", values.size(), format_shape(shape));
  Tensor tensor = empty(std::move(shape), dtype);
  write(tensor, values);
  return tensor;
}

void Context::write(const Tensor& to, std::span<const float> values) const {
  const TensorChecker checker(*this);
  const TensorView target = checker.check(to, "the tensor to write", Access::write);
  require<MismatchError>(target.size() == std::ssize(values), "{} values do not have the shape {}",
                         values.size(), format_shape(to.shape));
  const Tensor floats = to.dtype == DType::fp32 ? to : empty(to.shape);
  state_->stream().copy_now(floats.data, values.data(), bytes_of<float>(target.size()));
  if (to.dtype != DType::fp32)
    state_->optimizer_ops().convert(matrix_view(floats), target, state_->stream());
}

std::vector<float> Context::download(const Tensor& from) const {
  const TensorChecker checker(*this);
  const TensorView source = checker.check(from, "the tensor to download", Access::read);
  const Tensor floats = from.dtype == DType::fp32 ? from : empty(from.shape);
  if (from.dtype != DType::fp32)
    state_->optimizer_ops().convert(source, matrix_view(floats), state_->stream());
  return lockstep::download(state_->stream(), static_cast<const float*>(floats.data),
                            source.size());
}

}  // namespace lockstep
