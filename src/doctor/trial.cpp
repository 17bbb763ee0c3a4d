#include "doctor/trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/device_array.hpp"

namespace lockstep::doctor {

void* Trial::upload(const void* data, Index bytes) {
  void* memory = buffers_.emplace_back(device_.allocate(bytes)).data();
  stream_.copy_now(memory, data, bytes);
  return memory;
}

TensorView Trial::tensor(DType dtype, Index rows, Index cols, const Values& values, Index padding) {
  Values padded(rows * (cols + padding), kNan);
  for (Index row = 0; row < rows; ++row) {
    std::copy_n(values.begin() + row * cols, cols, padded.begin() + row * (cols + padding));
  }
  return {array(encode(padded, dtype)), dtype, rows, cols, padding};
}

Values Trial::read(TensorView view) const {
  const Index span = view.size() == 0 ? 0 : view.rows * view.stride() - view.padding;
  std::vector<std::byte> bytes =
      download(stream_, view.as<std::byte>(), span * size_of(view.dtype));
  view.data = bytes.data();
  Values values;
  for (Index row = 0; row < view.rows; ++row) {
    const Values part = values_of(view.row_range({row, row + 1}));
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

void Trial::expect(std::string_view name, TensorView actual, const Values& expected,
                   const Values& noise) {
  Values tolerances = noise;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    tolerances[i] += (rounding_of(actual.dtype) + 1e-6) * std::abs(expected[i]);
  }
  compare(name, actual, expected, tolerances);
}

void Trial::expect_exactly(std::string_view name, TensorView actual, const Values& expected) {
  compare(name, actual, expected, Values(expected.size()));
}

void Trial::compare(std::string_view name, TensorView actual, const Values& expected,
                    const Values& tolerances) {
  const Values values = read(actual);
  expect_number(fmt::format("the size of {}", name), static_cast<double>(values.size()),
                static_cast<double>(expected.size()), 0);
  for (std::size_t i = 0; i < values.size() && fault_.empty(); ++i) {
    if (is_within(values[i], expected[i], tolerances[i])) continue;
    expect_number(fmt::format("element {} of {} ({} x {}, {})", i, name, actual.rows, actual.cols,
                              name_of(actual.dtype)),
                  values[i], expected[i], tolerances[i]);
  }
}

void Trial::expect_number(std::string_view name, double actual, double expected, double tolerance) {
  if (!fault_.empty() || is_within(actual, expected, tolerance)) return;
  fault_ = fmt::format("{} is {:.9g}, and should be {:.9g} within {:.2g}", name, actual, expected,
                       tolerance);
}

}  // namespace lockstep::doctor
