// Kernels in which a thread reads and writes one pack, and needs no other thread.

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pack.cuh"

namespace lockstep::cuda {
namespace {

__global__ void deposit_kernel(TensorView from, GradientSlot to) {
  const Index at = thread_in_grid() * kWidePack;
  on_pack<kWidePack>(at, from.size(), are_aligned(from.data, to.view.data),
                     [&](auto lanes) { lanes.deposit(lanes.get(from, at), to, at); });
}

__global__ void divide_kernel(TensorView values, float divisor) {
  const Index at = thread_in_grid() * kWidePack;
  on_pack<kWidePack>(at, values.size(), is_aligned(values.data), [&](auto lanes) {
    Pack<kWidePack> pack = lanes.get(values, at);
#pragma unroll
    for (int i = 0; i < kWidePack; ++i) pack[i] /= divisor;
    lanes.put(pack, values, at);
  });
}

__global__ void sum_in_order_kernel(TensorView terms, TensorView sum) {
  const Index at = thread_in_grid() * kWidePack;
  on_pack<kWidePack>(at, terms.cols, are_aligned(terms, sum.data), [&](auto lanes) {
    Pack<kWidePack> total = lanes.get(terms, at);
    for (Index row = 1; row < terms.rows; ++row) {
      lanes.add_to(total, lanes.get(terms, row * terms.cols + at));
    }
    lanes.put(total, sum, at);
  });
}

__global__ void accumulate_kernel(AccumulateArgs args) {
  const Index at = thread_in_grid() * kWidePack;
  on_pack<kWidePack>(at, args.terms.cols, are_aligned(args.terms, args.sum.data), [&](auto lanes) {
    float* sum = args.sum.as<float>() + at;
    Pack<kWidePack> total = args.is_first ? Pack<kWidePack>{} : lanes.get(sum);
    for (Index row = 0; row < args.terms.rows; ++row)
      lanes.add_to(total, lanes.get(args.terms, row * args.terms.cols + at));
    lanes.put(total, sum);
  });
}

__global__ void finish_matmul_kernel(TensorView sums, MatmulArgs args) {
  const PackInGrid pack(thread_in_grid(), sums.cols);
  if (pack.row >= sums.rows) return;
  const auto at = [&](TensorView view) { return pack.row * view.stride() + pack.col; };
  const TensorView start = args.start();
  on_pack<kWidePack>(pack.col, sums.cols, are_aligned(sums, args.c, args.bias, start),
                     [&](auto lanes) {
                       Pack<kWidePack> c = lanes.get(sums.as<float>() + at(sums));
                       if (args.bias.is_given()) lanes.add_to(c, lanes.get(args.bias, pack.col));
                       if (start.is_given()) lanes.add_to(c, lanes.get(start, at(start)));
                       lanes.put(c, args.c, at(args.c));
                     });
}

__global__ void scale_kernel(ScaleArgs args) {
  const PackInGrid pack(thread_in_grid(), args.input.cols);
  if (pack.row >= args.input.rows) return;
  const auto at = [&](TensorView view) { return pack.row * view.stride() + pack.col; };
  const DropoutMask& mask = args.dropout;
  const bool aligned = are_aligned(args.input, args.output, args.addend);
  on_pack<kWidePack>(pack.col, args.input.cols, aligned, [&](auto lanes) {
    Pack<kWidePack> values = lanes.get(args.input, at(args.input));
    const std::uint32_t key = mask.key_of(pack.row);
    const float kept = args.factor * mask.kept_factor();
#pragma unroll
    for (int i = 0; i < kWidePack; ++i) values[i] *= mask.keeps(key, pack.col + i) ? kept : 0;
    if (args.addend.is_given()) lanes.add_to(values, lanes.get(args.addend, at(args.addend)));
    lanes.put(values, args.output, at(args.output));
  });
}

__global__ void store_kernel(StoreArgs args) {
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof args.bytes); ++i) {
    if (i < args.size) args.to[i] = args.bytes[i];
  }
}

__global__ void signal_kernel(Beacon* beacon, std::uint8_t code) {
  *beacon = (*beacon / kBeaconCodes + 1) * kBeaconCodes + code;
}

}  // namespace

void convert(TensorView from, TensorView to, CudaStream& stream) {
  launch_threads<deposit_kernel>(stream, PackInGrid::count(1, from.size()), from,
                                 GradientSlot{to, false});
}

void add(TensorView from, TensorView to, CudaStream& stream) {
  launch_threads<deposit_kernel>(stream, PackInGrid::count(1, from.size()), from,
                                 GradientSlot{to, true});
}

void scale(const ScaleArgs& args, CudaStream& stream) {
  launch_threads<scale_kernel>(stream, PackInGrid::count(args.input.rows, args.input.cols), args);
}

void accumulate(const AccumulateArgs& args, CudaStream& stream) {
  launch_threads<accumulate_kernel>(stream, PackInGrid::count(1, args.terms.cols), args);
}

void divide(TensorView values, float divisor, CudaStream& stream) {
  launch_threads<divide_kernel>(stream, PackInGrid::count(1, values.size()), values, divisor);
}

void store(const StoreArgs& args, CudaStream& stream) { launch<store_kernel>(stream, 1, 1, args); }

void sum_in_order(TensorView terms, TensorView sum, CudaStream& stream) {
  launch_threads<sum_in_order_kernel>(stream, PackInGrid::count(1, terms.cols), terms, sum);
}

void finish_matmul(TensorView sums, const MatmulArgs& args, CudaStream& stream) {
  launch_threads<finish_matmul_kernel>(stream, PackInGrid::count(sums.rows, sums.cols), sums, args);
}

void signal(Beacon* beacon, std::uint8_t code, CudaStream& stream) {
  launch<signal_kernel>(stream, 1, 1, beacon, code);
}

}  // namespace lockstep::cuda
