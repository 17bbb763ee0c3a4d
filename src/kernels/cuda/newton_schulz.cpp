#include "kernels/cuda/newton_schulz.hpp"

#include <algorithm>

#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {
namespace {

/// args.sums = x x', or x' x, on and above the diagonal. Each panel of rows is a matmul that starts
/// at the diagonal, so eight panels do 56% of the whole one's work.
void upper_gram(MatrixBatch x, bool of_columns, const NewtonSchulzArgs& args, CublasLt& cublas,
                CudaStream& stream) {
  constexpr Index kMostPanels = 8;
  const TensorView sums = args.sums.first;
  const Index panels = std::clamp<Index>(sums.rows / args.panel_rows, 1, kMostPanels);
  // Whole tiles of cuBLASLt's kernels, which also keeps the operands aligned.
  const Index height = round_up(ceil_div(sums.rows, panels), std::min<Index>(128, args.panel_rows));
  const auto part = [&](Range range) {
    return of_columns ? x.first.column_range(range) : x.first.row_range(range);
  };
  for (Index top = 0; top < sums.rows; top += height) {
    const Range rows{top, std::min(top + height, sums.rows)};
    const Range cols{top, sums.cols};
    cublas.multiply({.a = part(rows),
                     .transpose_a = of_columns,
                     .b = part(cols),
                     .transpose_b = !of_columns,
                     .c = sums.row_range(rows).column_range(cols)},
                    stream,
                    {.count = x.count, .strides = {x.first.size(), x.first.size(), sums.size()}});
  }
}

}  // namespace

void newton_schulz(const NewtonSchulzArgs& args, CublasLt& cublas, CudaStream& stream) {
  upper_gram(args.x, args.is_tall(), args, cublas, stream);
  symmetrize(args.sums, {}, args.gram, stream);
  upper_gram(args.gram, false, args, cublas, stream);
  symmetrize(args.sums, args.gram.first, args.polynomial, stream);
  const TensorView x = args.x.first;
  const TensorView polynomial = args.polynomial.first;
  cublas.multiply({.a = args.is_tall() ? x : polynomial,
                   .b = args.is_tall() ? polynomial : x,
                   .c = args.next.first},
                  stream, {.count = args.x.count});
}

}  // namespace lockstep::cuda
