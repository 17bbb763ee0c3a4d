#pragma once

#include <span>
#include <string>

#include "core/host.hpp"
#include "kernels/backend.hpp"
#include "kernels/cpu/arithmetic.hpp"
#include "kernels/model_ops.hpp"
#include "kernels/optimizer_ops.hpp"

// The CPU's kernels as blocking calls. OptimizerOps and ModelOps say what each computes.

namespace lockstep::cpu {

/// The instruction set that the kernels chose on this processor.
std::string instruction_set();
/// What one core's multiply-adds reach in a second, by a trial of a few milliseconds.
double peak_flops_of_a_core();
/// The cores that OpenMP pins its threads to, as OMP_PROC_BIND or OMP_PLACES ask; or none.
CoreSet pinned_cores();

/// As make_cpu_backend(), with the arithmetic that its fast path for bf16 is to use.
Backend make_backend(int threads, Arithmetic for_bf16);

void analyse(const AnalyseArgs& args, int threads);
void adamw(const AdamWArgs& args, int threads);
void muon_momentum(const MuonMomentumArgs& args, int threads);
void normalize(const NormalizeArgs& args, int threads);
void newton_schulz(const NewtonSchulzArgs& args, Arithmetic arithmetic, int threads);
void muon_update(const MuonUpdateArgs& args, int threads);
void convert(TensorView from, TensorView to, int threads);
void copy_blocks(const CopyBlocksArgs& args, int threads);
void accumulate(const AccumulateArgs& args, int threads);
void checksum(const ChecksumArgs& args, int threads);
void divide(TensorView values, float divisor, int threads);

/// Adds `terms`, arrays like `sum`, from left to right in at least fp32, and rounds once. `sum`
/// may be one of them.
void sum_arrays(std::span<const void* const> terms, TensorView sum, int threads);
/// The same into the flat `args.gradients`, with analyse() in that one pass. It sums only the
/// blocks.
void sum_and_analyse(std::span<const void* const> terms, const AnalyseArgs& args, int threads);

void matmul(const MatmulArgs& args, Arithmetic arithmetic, int threads);
void sum_rows(TensorView input, GradientSlot sum, int threads);
void add(TensorView from, TensorView to, int threads);
void scale(const ScaleArgs& args, int threads);
void embed(const EmbedArgs& args, int threads);
void embed_backward(const EmbedBackwardArgs& args, int threads);
void layer_norm(const LayerNormArgs& args, int threads);
void layer_norm_backward(const LayerNormBackwardArgs& args, int threads);
void nonlinearity(const NonlinearityArgs& args, int threads);
void swiglu(const SwiGluArgs& args, int threads);
void rotate(const RotateArgs& args, int threads);
void attention(const AttentionArgs& args, Arithmetic arithmetic, int threads);
void attention_backward(const AttentionBackwardArgs& args, Arithmetic arithmetic, int threads);
void cross_entropy(const CrossEntropyArgs& args, int threads);
void squared_error(const SquaredErrorArgs& args, int threads);

}  // namespace lockstep::cpu
