// oneDNN's own threading changes the bits with the thread count. So the product is cut into tiles
// that depend on its shape alone, and each tile is one single-threaded call.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kTileRows = 96;
constexpr Index kTileCols = 192;
constexpr Index kTileDepth = 384;
/// A task takes up to this many tiles of one row, and prepares their part of `a` once.
constexpr Index kMostTilesPerTask = 8;

struct Scratch {
  std::array<float, kTileRows * kTileDepth> a;
  std::array<float, kTileRows * kTileDepth> a_transposed;
  std::array<float, kTileDepth * kTileCols> b;
  std::array<float, kTileRows * kTileCols * kMostTilesPerTask> c;
};

/// Part of `matrix` as fp32: in place if it is that already, or else widened into `space`.
Panel panel_of(TensorView matrix, Range down, Range across, float* space) {
  const Index first = down.begin * matrix.stride() + across.begin;
  if (matrix.dtype == DType::fp32) return {matrix.as<float>() + first, matrix.stride()};
  const Panel panel{space, across.size()};
  for (Index row = 0; row < down.size(); ++row) {
    widen(matrix, first + row * matrix.stride(), across.size(), panel.row(row));
  }
  return panel;
}

Panel left_panel(const MatmulArgs& args, Range rows, Range depth, Scratch& scratch) {
  if (!args.transpose_a) return panel_of(args.a, rows, depth, scratch.a.data());
  // oneDNN is a quarter slower on a transposed left operand than transposing it here first.
  const Panel panel{scratch.a_transposed.data(), depth.size()};
  transpose(panel_of(args.a, depth, rows, scratch.a.data()), depth.size(), rows.size(), panel);
  return panel;
}

/// Where the sums for part of c build up, holding whatever they start from.
Panel start_sums(const MatmulArgs& args, Range rows, Range cols, Scratch& scratch) {
  const bool in_place = args.c.dtype == DType::fp32;
  const Panel sums = in_place || args.accumulate ? panel_of(args.c, rows, cols, scratch.c.data())
                                                 : Panel{scratch.c.data(), cols.size()};
  if (const TensorView addend = args.epilogue.addend; addend.is_given()) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      widen(addend, row * addend.cols + cols.begin, cols.size(), sums.row(row - rows.begin));
    }
  }
  if (args.bias.is_given()) {
    const Panel bias = panel_of(args.bias, {0, 1}, cols, scratch.b.data());
    for (Index row = 0; row < rows.size(); ++row) {
      const TensorView to = flat_view(sums.row(row), DType::fp32, cols.size());
      deposit(bias.data, {to, args.start().is_given()}, 0, cols.size());
    }
  }
  return sums;
}

void multiply_part(const MatmulArgs& args, Range rows, Range cols) {
  auto& scratch = *reinterpret_cast<Scratch*>(thread_scratch(sizeof(Scratch) / sizeof(float)));
  const Range whole_depth{0, args.depth()};
  const Panel sums = start_sums(args, rows, cols, scratch);

  for (Index step = 0; step < ceil_div(whole_depth.end, kTileDepth); ++step) {
    const Range depth = piece_of(whole_depth, kTileDepth, step);
    const Panel a = left_panel(args, rows, depth, scratch);
    for (Index index = 0; index < ceil_div(cols.size(), kTileCols); ++index) {
      const Range tile = piece_of(cols, kTileCols, index);
      const Panel b = args.transpose_b ? panel_of(args.b, tile, depth, scratch.b.data())
                                       : panel_of(args.b, depth, tile, scratch.b.data());
      gemm({.m = rows.size(),
            .n = tile.size(),
            .k = depth.size(),
            .a = a.data,
            .a_stride = a.stride,
            .b = b.data,
            .b_stride = b.stride,
            .transpose_b = args.transpose_b,
            .c = sums.data + index * kTileCols,
            .c_stride = sums.stride,
            .accumulate = step > 0 || args.start().is_given() || args.bias.is_given()});
    }
  }

  if (args.c.dtype == DType::fp32) return;
  for (Index row = rows.begin; row < rows.end; ++row) {
    narrow(sums.row(row - rows.begin), args.c, row * args.c.stride() + cols.begin, cols.size());
  }
}

void matmul_simd(const MatmulArgs& args, int threads) {
  const Index row_tiles = ceil_div(args.c.rows, kTileRows);
  const Index col_tiles = ceil_div(args.c.cols, kTileCols);
  // The grouping of tiles into tasks may follow the thread count: it changes no arithmetic.
  const Index wanted_tasks = threads == 1 ? 1 : Index{6} * threads;
  const Index tiles_per_task =
      std::clamp<Index>(row_tiles * col_tiles / wanted_tasks, 1, kMostTilesPerTask);
  const Index tasks_per_row = ceil_div(col_tiles, tiles_per_task);
  const Index cols_per_task = ceil_div(col_tiles, tasks_per_row) * kTileCols;
  parallel_for(threads, row_tiles * tasks_per_row, [&](Index task) {
    multiply_part(args, piece_of({0, args.c.rows}, kTileRows, task % row_tiles),
                  piece_of({0, args.c.cols}, cols_per_task, task / row_tiles));
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(matmul_simd);

void matmul(const MatmulArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(matmul_simd)(args, threads);
  const Epilogue& epilogue = args.epilogue;
  if (epilogue.gelu_output.is_given())
    nonlinearity({Nonlinearity::gelu, args.c, epilogue.gelu_output}, threads);
  if (epilogue.gelu_input.is_given())
    nonlinearity({Nonlinearity::gelu, epilogue.gelu_input, args.c, args.c}, threads);
}

}  // namespace lockstep::cpu
#endif
