#pragma once

#include "doctor/trial.hpp"
#include "kernels/optimizer_ops.hpp"

namespace lockstep::doctor {

struct MatricesCase {
  DType dtype;
  Index rows;
  Index cols;
  Index count;
};

/// The normalization and one iteration.
void try_orthogonalization(Trial& trial, OptimizerOps& ops, const MatricesCase& matrices);
/// The passes before and after it, for weights and gradients of that type.
void try_muon_passes(Trial& trial, OptimizerOps& ops, DType dtype, Index size);

}  // namespace lockstep::doctor
