#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/adamw.hpp"
#include "lockstep/context.hpp"

// The parts of a step on their own, for a loop of the caller's. None of them uses MPI.

namespace lockstep {

struct GradientStatistics {
  bool finite = true;
  /// The largest magnitude and the L2 norm. Both are NaN if any element is.
  double largest = 0;
  double norm = 0;
  /// The position in the list of the first tensor that is not finite.
  std::optional<Index> first_bad{};
};

/// Reads the gradients once, writes nothing, and waits for the result.
GradientStatistics measure_gradients(const Context& context, const std::vector<Tensor>& gradients);

/// Divides in place, and measures the result. That is not finite if an element was not, or has
/// overflowed its type; a NaN stays a NaN.
GradientStatistics unscale_gradients(const Context& context, const std::vector<Tensor>& gradients,
                                     double gradient_scale);

struct UpdateStep {
  /// How many updates the tensors have had before this one.
  std::uint64_t updates = 0;
  /// The gradients are divided by the one, and multiplied by the other, which is in (0, 1].
  double gradient_scale = 1;
  double clip_factor = 1;
  /// Checks all arguments, and changes nothing.
  bool skip = false;
};

UpdateCoefficients adamw_coefficients(const AdamW& adamw, const UpdateStep& step);

/// All of one shape. The state is fp32, and the caller must zero it before the first update.
struct UpdateTensors {
  Tensor value{};
  Tensor grad{};
  Tensor m{};
  Tensor v{};
  /// With AMSGrad, and only then.
  std::optional<Tensor> v_max{};
  /// For a 16-bit value, which then becomes this rounded. The caller must copy the value
  /// into it before the first update.
  std::optional<Tensor> master{};
};

/// AdamW in one pass over each tensor, in place. It neither writes the gradients nor looks for
/// NaN. Returns the count of updates to pass next time.
[[nodiscard]] std::uint64_t adamw_update(const Context& context,
                                         const std::vector<UpdateTensors>& tensors,
                                         const AdamW& adamw, const UpdateStep& step);

/// In host memory, all of one length.
struct ReferenceTensors {
  std::span<double> value{};
  std::span<const double> grad{};
  std::span<double> m{};
  std::span<double> v{};
  /// With AMSGrad, and only then.
  std::span<double> v_max{};
};

/// The same update from its definition, in fp64, by code that shares nothing with the kernels.
[[nodiscard]] std::uint64_t reference_update(const ReferenceTensors& tensors, const AdamW& adamw,
                                             const UpdateStep& step);

}  // namespace lockstep
