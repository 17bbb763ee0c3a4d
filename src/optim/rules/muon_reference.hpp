#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/random.hpp"
#include "lockstep/tensor.hpp"
#include "optim/verify/reference_math.hpp"

namespace lockstep::reference {

/// Muon for the elements of one matrix, but for the orthogonalization.
class MuonUpdate {
 public:
  MuonUpdate(const GroupSettings& settings, const Shape& shape);

  Expected momentum(double old_momentum, double gradient) const;
  Expected direction(double new_momentum, double gradient) const;
  Expected master(double old_master, double orthogonalized) const;

 private:
  GroupSettings settings_;
  double scale_;
};

/// Row-major, as a device wrote it.
struct StoredMatrix {
  std::vector<std::byte> bytes;
  DType dtype = DType::fp32;
  Index rows = 0;
  Index cols = 0;
};

/// All that a device wrote while it orthogonalized one matrix.
struct Orthogonalization {
  struct Iteration {
    StoredMatrix gram;
    StoredMatrix polynomial;
    StoredMatrix next;
  };

  StoredMatrix input;
  StoredMatrix normalized;
  std::vector<Iteration> iterations;
};

/// The first, or nothing. The iterations amplify rounding so much that a right result in bf16 is
/// far from fp64's, so each matmul is checked from the operands that it really had.
/// docs/optimizers.md derives the bound.
std::string find_mismatch(const Orthogonalization& work, const Random& random);

}  // namespace lockstep::reference
