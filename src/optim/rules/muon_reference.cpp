#include "optim/rules/muon_reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "comm/activity.hpp"

namespace lockstep::reference {
namespace {

// Jordan and others, 2024.
constexpr double kA = 3.4445;
constexpr double kB = -4.7750;
constexpr double kC = 2.0315;

/// Up to so many multiplications in a matmul, it is worked out whole.
constexpr Index kLargestWhole = Index{1} << 20;
constexpr Index kProbes = 4;
/// Over that many probes of random signs, a row's error looks so many times its true length with a
/// chance below 1e-14.
constexpr double kProbeSlack = 4.5;

Expected sum_of_two(double first, double second) {
  return {first + second, 8 * kRounding * (std::abs(first) + std::abs(second)) + kUnderflow};
}

double rounding_in(DType dtype) { return dtype == DType::fp32 ? kRounding : 0x1p-8; }

std::vector<double> row_of(const StoredMatrix& matrix, Index row) {
  const Index bytes = matrix.cols * size_of(matrix.dtype);
  note_progress();
  return decode(std::span(matrix.bytes).subspan(row * bytes, bytes), matrix.dtype);
}

double length_of(std::span<const double> values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

/// A few columns, row-major.
struct Columns {
  Index count;
  std::vector<double> values;

  std::span<const double> row(Index index) const {
    return std::span(values).subspan(index * count, count);
  }
};

/// A stored matrix or its transpose. It decodes a row at a time.
class Operand {
 public:
  Operand(const StoredMatrix& stored, bool transposed) : stored_(stored), transposed_(transposed) {}

  Index rows() const { return transposed_ ? stored_.cols : stored_.rows; }
  Operand transposed() const { return {stored_, !transposed_}; }

  struct Product {
    Columns columns;
    /// Of the operand's own rows.
    std::vector<double> lengths;
  };

  Product times(const Columns& right) const {
    const Index count = right.count;
    Product product{{count, std::vector<double>(rows() * count)}, std::vector<double>(rows())};
    for (Index row = 0; row < stored_.rows; ++row) {
      for (Index col = 0; const double value : row_of(stored_, row)) {
        const Index to = transposed_ ? col : row;
        const double* terms = &right.values[(transposed_ ? row : col) * count];
        double* sums = &product.columns.values[to * count];
        for (Index k = 0; k < count; ++k) sums[k] += value * terms[k];
        product.lengths[to] += value * value;
        ++col;
      }
    }
    for (double& length : product.lengths) length = std::sqrt(length);
    return product;
  }

 private:
  const StoredMatrix& stored_;
  bool transposed_;
};

/// Checks the matmuls of a matrix, by what each side makes of some vectors. For a small one those
/// are the unit vectors, and so give every element.
class MatmulCheck {
 public:
  MatmulCheck(const StoredMatrix& x, const Random& random)
      : edge_(std::min(x.rows, x.cols)),
        is_whole_(x.rows * x.cols <= kLargestWhole / edge_),
        rounding_(rounding_in(x.dtype)) {
    probes_.count = is_whole_ ? edge_ : kProbes;
    probes_.values.resize(edge_ * probes_.count);
    for (Index i = 0; double& value : probes_.values) {
      // The signs are scaled so that a row keeps its length on average.
      const double sign = random.uniform(i) < 0.5 ? -1 : 1;
      value = is_whole_ ? static_cast<double>(i % (edge_ + 1) == 0) : sign / std::sqrt(kProbes);
      ++i;
    }
  }

  Operand::Product probe(const Operand& operand) const { return operand.times(probes_); }

  /// `actual` must be `left` times `right`, of which both have been probed.
  std::string check_product(const char* name, const Operand::Product& actual, const Operand& left,
                            const Operand::Product& right) const {
    const Operand::Product exact = left.times(right.columns);
    const double cancelling = cancelling_error(right);
    return compare(name, actual.columns, exact.columns, [&](Index row) {
      return (rounding_ + steady_error(right)) * actual.lengths[row] +
             cancelling * exact.lengths[row];
    });
  }

  std::string check_polynomial(const Operand::Product& actual, const Operand& gram,
                               const Operand::Product& probed_gram) const {
    Columns exact = gram.times(probed_gram.columns).columns;
    for (std::size_t i = 0; i < exact.values.size(); ++i)
      exact.values[i] =
          kA * probes_.values[i] + kB * probed_gram.columns.values[i] + kC * exact.values[i];
    const double cancelling = cancelling_error(probed_gram);
    return compare("the polynomial", actual.columns, exact, [&](Index row) {
      // The square's row is no longer than the other terms together.
      const double terms = kA + std::abs(kB) * probed_gram.lengths[row] + actual.lengths[row];
      return rounding_ * actual.lengths[row] + (steady_error(probed_gram) + 4 * kRounding) * terms +
             kC * cancelling * probed_gram.lengths[row];
    });
  }

 private:
  /// Relative to the result: terms of one sign, whose roundings all go one way.
  static double steady_error(const Operand::Product& right) {
    return static_cast<double>(right.lengths.size()) * kRounding;
  }

  /// Relative to a row of the left operand: terms that cancel, whose roundings add like random
  /// ones. A tensor core truncates, which doubles each.
  static double cancelling_error(const Operand::Product& right) {
    const auto depth = static_cast<double>(right.lengths.size());
    return std::min(2 * depth, 16 * std::sqrt(depth)) * kRounding * length_of(right.lengths);
  }

  template <class BoundOf>
  std::string compare(const char* name, const Columns& actual, const Columns& exact,
                      const BoundOf& bound_of) const {
    constexpr double kFlushed = 1e-30;
    std::vector<double> errors(actual.count);
    for (Index row = 0; row < std::ssize(actual.values) / actual.count; ++row) {
      std::ranges::transform(actual.row(row), exact.row(row), errors.begin(), std::minus());
      const double error = length_of(errors);
      const double bound = (is_whole_ ? 1.01 : kProbeSlack) * bound_of(row) + kFlushed;
      if (error <= bound && std::isfinite(error)) continue;
      return fmt::format("{} is off by {:.3g} in its vector {}, and may be by {:.2g}", name, error,
                         row, bound);
    }
    return {};
  }

  Index edge_;
  bool is_whole_;
  double rounding_;
  Columns probes_{};
};

std::string check_normalization(const StoredMatrix& input, const StoredMatrix& normalized) {
  std::vector<double> lengths(input.rows);
  for (Index row = 0; row < input.rows; ++row) lengths[row] = length_of(row_of(input, row));
  const double norm = std::max(length_of(lengths), 1e-7);
  const double tolerance = rounding_in(input.dtype) + 4 * kRounding;
  for (Index row = 0; row < input.rows; ++row) {
    const std::vector<double> actual = row_of(normalized, row);
    for (Index col = 0; const double value : row_of(input, row)) {
      const Expected right{value / norm,
                           (tolerance * std::abs(value) + kUnderflow) / norm + kUnderflow};
      if (!right.admits(actual[col]))
        return fmt::format("element {} is {:.9g} once normalized, and should be {:.9g}",
                           row * input.cols + col, actual[col], right.value);
      ++col;
    }
  }
  return {};
}

std::string check_iteration(const MatmulCheck& check, const StoredMatrix& stored_x,
                            const Orthogonalization::Iteration& iteration) {
  // All is turned so that X has at least as many rows as columns.
  const bool is_turned = stored_x.rows <= stored_x.cols;
  const Operand x(stored_x, is_turned);
  const Operand gram(iteration.gram, is_turned);
  const Operand::Product probed_gram = check.probe(gram);
  const Operand::Product probed_polynomial = check.probe({iteration.polynomial, is_turned});
  std::string mismatch =
      check.check_product("the Gram matrix", probed_gram, x.transposed(), check.probe(x));
  if (mismatch.empty()) mismatch = check.check_polynomial(probed_polynomial, gram, probed_gram);
  if (mismatch.empty())
    mismatch = check.check_product("the result", check.probe({iteration.next, is_turned}), x,
                                   probed_polynomial);
  return mismatch;
}

}  // namespace

MuonUpdate::MuonUpdate(const GroupSettings& settings, const Shape& shape) : settings_(settings) {
  const auto rows = static_cast<double>(shape[0]);
  const auto cols = static_cast<double>(shape[1]);
  const double longer = std::max(rows, cols);
  scale_ = std::sqrt(settings.muon_scaling == MuonScaling::original ? longer / cols : longer / 25);
}

Expected MuonUpdate::momentum(double old_momentum, double gradient) const {
  return sum_of_two(settings_.momentum * old_momentum,
                    (1 - settings_.momentum) * (settings_.maximize ? -gradient : gradient));
}

Expected MuonUpdate::direction(double new_momentum, double gradient) const {
  // Nesterov's direction is the momentum one such step further.
  return settings_.nesterov ? momentum(new_momentum, gradient) : Expected{new_momentum, kUnderflow};
}

Expected MuonUpdate::master(double old_master, double orthogonalized) const {
  const double decayed = old_master - settings_.lr * settings_.weight_decay * old_master;
  Expected right = sum_of_two(decayed, -settings_.lr * scale_ * orthogonalized);
  right.tolerance += 2 * DBL_EPSILON * std::abs(old_master);
  // An update that overflows is as the definition has it. The next step finds it, and skips.
  const bool overflows = std::abs(right.value) > FLT_MAX;
  return overflows ? Expected{std::copysign(HUGE_VAL, right.value)} : right;
}

std::string find_mismatch(const Orthogonalization& work, const Random& random) {
  constexpr int kRightCount = 5;
  if (std::ssize(work.iterations) != kRightCount)
    return fmt::format("there are {} iterations, not {}", work.iterations.size(), kRightCount);
  if (std::string mismatch = check_normalization(work.input, work.normalized); !mismatch.empty())
    return mismatch;
  const StoredMatrix* x = &work.normalized;
  for (int number = 1; const Orthogonalization::Iteration& iteration : work.iterations) {
    const std::string mismatch =
        check_iteration(MatmulCheck(*x, random.fork(number)), *x, iteration);
    if (!mismatch.empty()) return fmt::format("iteration {}: {}", number, mismatch);
    x = &iteration.next;
    ++number;
  }
  return {};
}

}  // namespace lockstep::reference
