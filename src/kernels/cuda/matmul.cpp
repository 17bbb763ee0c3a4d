#include "kernels/cuda/matmul.hpp"

#include "core/error.hpp"
#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {

void Matmul::run(const MatmulArgs& args, CudaStream& stream) {
  if (args.c.size() == 0) return;
  MatmulArgs linear = args;
  linear.epilogue = {.addend = args.epilogue.addend};
  linear.bias_grad = {};

  if (const TensorView output = args.epilogue.gelu_output; output.is_given()) {
    if (try_fused(FastPath::gelu, args, stream)) return;
    run_linear(linear, stream);
    nonlinearity({Nonlinearity::gelu, args.c, output}, stream);
  } else if (const TensorView input = args.epilogue.gelu_input; input.is_given()) {
    if (try_fused(FastPath::gelu_gradient, args, stream)) return;
    run_linear(linear, stream);
    nonlinearity({Nonlinearity::gelu, input, args.c, args.c}, stream);
  } else if (args.bias_grad.slot.view.is_given()) {
    if (try_fused_bias_gradient(args, stream)) return;
    sum_rows(args.bias_grad_source(), args.bias_grad.slot, stream);
    run_linear(linear, stream);
  } else {
    run_linear(linear, stream);
  }
}

bool Matmul::try_fused(FastPath path, const MatmulArgs& args, CudaStream& stream) {
  const DType dtype = args.a.dtype;
  if (!paths_.is_on(path, dtype)) return false;
  if (cublas_.try_multiply(args, stream)) return true;
  if (paths_.is_always_taken(path, dtype)) {
    paths_.note_plain_shape(path, dtype,
                            fmt::format("{} x {} x {}", args.c.rows, args.c.cols, args.depth()));
  }
  return false;
}

bool Matmul::try_fused_bias_gradient(const MatmulArgs& args, CudaStream& stream) {
  const GradientSlot slot = args.bias_grad.slot;
  if (!slot.accumulate) return try_fused(FastPath::bias_gradient, args, stream);

  // cuBLASLt can only replace it.
  const TensorView term =
      flat_view(stream.scratch<float>(slot.view.size()), slot.view.dtype, slot.view.size());
  MatmulArgs replacing = args;
  replacing.bias_grad.slot = {term, false};
  if (!try_fused(FastPath::bias_gradient, replacing, stream)) return false;
  add(term, slot.view, stream);
  return true;
}

void Matmul::run_linear(const MatmulArgs& args, CudaStream& stream) {
  if (args.bias.is_given() ? try_fused(FastPath::bias, args, stream)
                           : cublas_.try_multiply(args, stream))
    return;

  TensorView sums = args.c;
  if (sums.dtype != DType::fp32 || args.accumulate) {
    sums = {stream.scratch<float>(sums.size()), DType::fp32, sums.rows, sums.cols};
  }
  cublas_.multiply({.a = args.a,
                    .transpose_a = args.transpose_a,
                    .b = args.b,
                    .transpose_b = args.transpose_b,
                    .c = sums},
                   stream);
  finish_matmul(sums, args, stream);
}

}  // namespace lockstep::cuda
