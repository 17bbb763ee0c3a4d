#pragma once

#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/param_access.hpp"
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

/// Writes fp32 tensors one at a time, so that no more than one need be in memory.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, const std::vector<ParamSpec>& tensors);

  /// In the order of `tensors`. The last one syncs the file.
  void append(std::span<const float> values);

 private:
  NewFile file_;
  std::vector<Index> sizes_;
  std::size_t appended_ = 0;
};

}  // namespace lockstep
