#pragma once

#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/shape.hpp"
#include "io/mapped_file.hpp"
#include "io/new_file.hpp"

namespace lockstep {

/// The format's own limit, in bytes.
inline constexpr Index kLongestHeader = 100'000'000;
inline constexpr Index kMostTensors = Index{1} << 20;

/// Every fault in the file is an InputError that names it.
class SafetensorsReader {
 public:
  struct Entry {
    std::string dtype;
    Shape shape;
    /// From the start of the file.
    Range bytes;
  };

  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const std::map<std::string, Entry>& entries() const { return entries_; }

  /// A tensor that is stored as F32, BF16 or F16; or its first `most` elements.
  std::vector<float> read(const std::string& name,
                          Index most = std::numeric_limits<Index>::max()) const;
  /// Those from element `first` on, which it must have.
  void read(const std::string& name, Index first, std::span<float> values) const;

 private:
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

/// "F32", "BF16" or "F16"; any other gives nothing.
std::optional<DType> dtype_named(std::string_view name);

struct TensorHeading {
  std::string name;
  DType dtype;
  Shape shape;
};

/// All that comes before the data of these tensors, which follows in their order.
std::string safetensors_header(const std::vector<TensorHeading>& tensors);

}  // namespace lockstep
