#pragma once

#include <type_traits>
#include <vector>

#include "core/device.hpp"

namespace lockstep {

/// Copies `count` values to the host, and waits for them.
template <class T>
std::vector<T> download(Stream& stream, const T* from, Index count) {
  std::vector<T> values(count);
  stream.copy_now(values.data(), from, bytes_of<T>(count));
  return values;
}

/// A small table of plain values in device memory. Uploads and downloads wait for the stream.
template <class T>
  requires std::is_trivially_copyable_v<T>
class DeviceArray {
 public:
  DeviceArray(Device& device, Stream& stream, const std::vector<T>& values)
      : buffer_(device.allocate(bytes_of<T>(std::ssize(values)))), size_(std::ssize(values)) {
    upload(stream, values);
  }

  T* data() const { return buffer_.as<T>(); }
  Index size() const { return size_; }

  /// `values` must be as long as the array.
  void upload(Stream& stream, const std::vector<T>& values) {
    stream.copy_now(buffer_.data(), static_cast<const void*>(values.data()), buffer_.bytes());
  }

  std::vector<T> download(Stream& stream) const {
    return lockstep::download(stream, data(), size_);
  }

 private:
  Buffer buffer_;
  Index size_;
};

}  // namespace lockstep
