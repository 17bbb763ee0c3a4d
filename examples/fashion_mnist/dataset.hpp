#pragma once

#include <zlib.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

// Fashion-MNIST, by Xiao, Rasul and Vollgraf of Zalando Research, in its gzipped IDX files.

inline constexpr int kPixels = 28 * 28;

/// The bytes of a file's items, each of which has `item_bytes`.
inline std::vector<std::uint8_t> read_idx(const std::string& path, int dimensions,
                                          std::size_t item_bytes) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file)
    throw std::runtime_error("cannot open " + path +
                             "; install dataset-fashion-mnist, or name its folder");
  std::vector<std::uint8_t> bytes;
  std::array<std::uint8_t, 65536> chunk{};
  int count = 0;
  while ((count = gzread(file.get(), chunk.data(), chunk.size())) > 0)
    bytes.insert(bytes.end(), chunk.begin(), chunk.begin() + count);

  // Big-endian words: the type and number of dimensions, and then each extent.
  const auto word = [&](std::size_t index) {
    std::size_t value = 0;
    for (std::size_t i = 0; i < 4; ++i) value = value * 256 + bytes[4 * index + i];
    return value;
  };
  const std::size_t header = 4 + std::size_t{4} * dimensions;
  if (count < 0 || bytes.size() <= header || word(0) != 0x800U + dimensions ||
      bytes.size() != header + word(1) * item_bytes) {
    throw std::runtime_error(path + " is damaged, or is not Fashion-MNIST");
  }
  return {bytes.begin() + static_cast<std::ptrdiff_t>(header), bytes.end()};
}

struct Batch {
  /// From -1 to 1.
  std::vector<float> pixels;
  std::vector<std::int32_t> labels;
};

class Dataset {
 public:
  /// `prefix` ends in "train" or "t10k".
  explicit Dataset(const std::string& prefix)
      : images_(read_idx(prefix + "-images-idx3-ubyte.gz", 3, kPixels)),
        labels_(read_idx(prefix + "-labels-idx1-ubyte.gz", 1, 1)) {
    if (images_.size() != labels_.size() * kPixels)
      throw std::runtime_error(prefix + " has not as many labels as images");
  }

  int size() const { return static_cast<int>(labels_.size()); }

  void append_to(Batch& batch, std::size_t item) const {
    for (std::size_t i = 0; i < kPixels; ++i)
      batch.pixels.push_back(static_cast<float>(images_[item * kPixels + i]) / 127.5F - 1);
    batch.labels.push_back(labels_[item]);
  }

 private:
  std::vector<std::uint8_t> images_;
  std::vector<std::uint8_t> labels_;
};
