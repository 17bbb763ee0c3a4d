#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/parameters.hpp"
#include "core/tensor_view.hpp"
#include "kernels/step_types.hpp"

namespace lockstep {

// Pointers and views are to device memory. Arrays of elements start at the first of `blocks`.

struct AnalyseArgs {
  const Block* blocks;
  Index block_count;
  TensorView gradients;
  BlockStats* stats;
};

struct DecideArgs {
  AdamWOptions options;
  /// What backward divided its loss by. With 0, tokens are not counted and ranks weigh the same.
  double nominal_tokens;
  int ranks;

  // By block, for all the blocks that tensors use.
  Index block_count;
  const Block* blocks;
  const BlockStats* stats;

  // By micro-batch.
  Index tally_count;
  const LossTally* tallies;

  // By tensor.
  Index tensor_count;
  const std::uint8_t* decays;
  const double* ranks_without_gradient;
  std::uint64_t* update_counts;
  UpdateCoefficients* coefficients;

  StepCounters* counters;
  StepResult* result;
};

struct UpdateArgs {
  const Block* blocks;
  Index block_count;
  const UpdateCoefficients* coefficients;
  TensorView gradients;
  float* m;
  float* v;
  float* master;
  /// Receives the rounded masters if it is 16-bit. In fp32 it is `master` itself.
  TensorView weights;
};

/// The kernels of the step. Each gives the same bits however its work is split among threads.
class OptimizerOps : public Interface {
 public:
  /// Measures each block, and writes nothing to the gradients.
  virtual void analyse(const AnalyseArgs& args, Stream& stream) = 0;
  /// Runs decide_step() on the device.
  virtual void decide(const DecideArgs& args, Stream& stream) = 0;
  /// AdamW, in one pass and in place.
  virtual void update(const UpdateArgs& args, Stream& stream) = 0;
  /// Copies between any two dtypes of a model, rounding to nearest even.
  virtual void convert(TensorView from, TensorView to, Stream& stream) = 0;
};

}  // namespace lockstep
