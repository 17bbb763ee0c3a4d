#pragma once

#include <map>
#include <vector>

#include "checkpoint/catalog.hpp"

namespace lockstep::checkpoint {

/// A run of an item's elements, on its way from a rank that holds it to the one that writes it.
struct Parcel {
  const Item* item;
  Range elements;
  /// The other of the two, unless both are this rank.
  int peer;
  Index file;
  bool ends_item = false;

  Index bytes() const { return elements.size() * size_of(item->heading.dtype); }
};

Index bytes_in(const std::vector<Parcel>& parcels);

/// One rank's part in a wave.
struct Wave {
  /// What it writes.
  std::vector<Parcel> own;
  std::vector<Parcel> for_others;
};

/// A writer's wave n is the nth run of so many bytes of its files. So a rank can find the waves of
/// its own elements without looking at anybody else's.
class WavePlanner {
 public:
  WavePlanner(const ParamLayout& layout, int rank, Index files);

  /// In the order of the files, and of their items.
  void add(const Item& item, bool is_replicated, Index file, int writer);
  /// Those that the rank has a part in.
  const std::map<Index, Wave>& waves() const { return waves_; }

 private:
  void cut(Parcel parcel, Index item_start, std::vector<Parcel> Wave::* list);

  const ParamLayout& layout_;
  int rank_;
  /// By writer.
  std::vector<Index> planned_bytes_;
  Index wave_bytes_;
  std::map<Index, Wave> waves_;
};

}  // namespace lockstep::checkpoint
