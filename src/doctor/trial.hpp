#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/device.hpp"
#include "doctor/values.hpp"

namespace lockstep::doctor {

/// Puts values on a device, reads results back, and remembers the first that was wrong.
class Trial {
 public:
  Trial(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  Stream& stream() const { return stream_; }

  /// Each array has memory of exactly its size, so that a sanitizer sees any overrun.
  template <class T>
  T* array(const std::vector<T>& values) {
    return static_cast<T*>(
        upload(static_cast<const void*>(values.data()), bytes_of<T>(std::ssize(values))));
  }
  /// Its padding is NaN.
  TensorView tensor(DType dtype, Index rows, Index cols, const Values& values, Index padding = 0);
  /// Full of NaN, which shows wherever a kernel fails to write.
  TensorView blank(DType dtype, Index rows, Index cols, Index padding = 0) {
    return tensor(dtype, rows, cols, Values(rows * cols, kNan), padding);
  }
  TensorView random(DType dtype, Index rows, Index cols) {
    return tensor(dtype, rows, cols, random_values(rows * cols, std::ssize(buffers_), dtype));
  }

  /// Waits for the stream.
  Values read(TensorView view) const;

  /// Within a final rounding to the tensor's dtype, and `noise` from the arithmetic before it.
  void expect(std::string_view name, TensorView actual, const Values& expected,
              const Values& noise);
  void expect(std::string_view name, TensorView actual, const Values& expected, double noise) {
    expect(name, actual, expected, Values(expected.size(), noise));
  }
  void expect_exactly(std::string_view name, TensorView actual, const Values& expected);
  void expect_number(std::string_view name, double actual, double expected, double tolerance);

  /// Empty if all was right.
  const std::string& fault() const { return fault_; }

 private:
  void* upload(const void* data, Index bytes);
  void compare(std::string_view name, TensorView actual, const Values& expected,
               const Values& tolerances);

  Device& device_;
  Stream& stream_;
  std::vector<Buffer> buffers_;
  std::string fault_;
  StreamGuard guard_{stream_};
};

}  // namespace lockstep::doctor
