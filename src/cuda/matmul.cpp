#include "cuda/matmul.hpp"

#include <cstdint>

#include "cuda/kernels/kernels.hpp"

namespace lockstep::cuda {
namespace {

/// cuBLASLt reaches its speed only where extents are multiples of 16 bytes.
constexpr Index kAlignedElements = 8;

enum class Axis : std::uint8_t { rows, cols, depth };

Index extent(const MatmulArgs& args, Axis axis) {
  if (axis == Axis::depth) return args.depth();
  return axis == Axis::rows ? args.c.rows : args.c.cols;
}

MatmulArgs part_of(MatmulArgs args, Axis axis, Range range) {
  const auto cut = [range](TensorView& matrix, bool across) {
    matrix = across ? matrix.column_range(range) : matrix.row_range(range);
  };
  if (axis != Axis::cols) cut(args.a, args.transpose_a == (axis == Axis::rows));
  if (axis != Axis::rows) cut(args.b, args.transpose_b == (axis == Axis::depth));
  if (axis != Axis::depth) cut(args.c, axis == Axis::cols);
  return args;
}

/// Padding aligns the rows of logits, but their number, such as 50,257, is still odd. So the last
/// few get a small product of their own.
bool try_in_two_parts(const MatmulArgs& args, CublasLt& cublas, CudaStream& stream) {
  Axis axis = Axis::cols;
  if (args.c.padding == 0) axis = args.transpose_a ? Axis::rows : Axis::depth;
  const Index whole = extent(args, axis);
  const Index bulk = whole / kAlignedElements * kAlignedElements;
  if (bulk == 0 || bulk == whole) return cublas.try_multiply(args, stream);

  // The small part goes first: it is the one whose sums may be rounded before they are complete.
  if (!cublas.try_multiply(part_of(args, axis, {bulk, whole}), stream)) return false;
  MatmulArgs rest = part_of(args, axis, {0, bulk});
  if (axis == Axis::depth) rest.accumulate = true;
  cublas.multiply(rest, stream);
  return true;
}

bool try_in_cublas(const MatmulArgs& args, bool may_fuse, CublasLt& cublas, CudaStream& stream) {
  const Epilogue& epilogue = args.epilogue;
  if (args.bias.is_given() || epilogue.gelu_input.is_given() || epilogue.gelu_output.is_given()) {
    return may_fuse && cublas.try_multiply(args, stream);
  }
  const bool padded = args.a.padding > 0 || args.c.padding > 0;
  return padded ? try_in_two_parts(args, cublas, stream) : cublas.try_multiply(args, stream);
}

}  // namespace

bool matmul(const MatmulArgs& args, bool may_fuse, CublasLt& cublas, CudaStream& stream) {
  if (args.c.size() == 0 || try_in_cublas(args, may_fuse, cublas, stream)) return true;

  TensorView sums = args.c;
  if (sums.dtype != DType::fp32 || args.accumulate) {
    sums = {stream.scratch<float>(sums.size()), DType::fp32, sums.rows, sums.cols};
  }
  cublas.multiply({.a = args.a,
                   .transpose_a = args.transpose_a,
                   .b = args.b,
                   .transpose_b = args.transpose_b,
                   .c = sums},
                  stream);
  finish_product(sums, args, stream);
  return false;
}

}  // namespace lockstep::cuda
