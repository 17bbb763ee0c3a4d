#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "io/safetensors.hpp"
#include "optim/store/state_view.hpp"

// Which tensors a checkpoint has, and in which files. Neither depends on the rank count.

namespace lockstep::checkpoint {

struct Item {
  NamedState state;
  TensorHeading heading;

  Index bytes() const { return element_count(heading.shape) * size_of(heading.dtype); }
};

struct FilePlan {
  std::string name;
  std::vector<Item> items;
  std::string header{};
  Index bytes = 0;
};

std::vector<Item> items_of(const ParamLayout& layout);
/// Once it has all its items.
void add_header(FilePlan& file);
std::vector<FilePlan> plan_files(const ParamLayout& layout);

/// For each file, the rank that writes or verifies it, so that all get about as many bytes.
template <class File>
std::vector<int> share_out(const std::vector<File>& files, int ranks) {
  std::vector<Index> loads(ranks);
  std::vector<int> chosen;
  for (const File& file : files) {
    chosen.push_back(static_cast<int>(std::ranges::min_element(loads) - loads.begin()));
    loads[chosen.back()] += file.bytes;
  }
  return chosen;
}

}  // namespace lockstep::checkpoint
