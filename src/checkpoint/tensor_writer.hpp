#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/waves.hpp"

namespace lockstep::checkpoint {

/// One rank's part in writing some files of tensors.
///
/// Each file has one writer, since two hosts cannot safely write one file over NFS. All write at
/// once, in waves, and before each wave the owners of its elements send them over.
class TensorWriter {
 public:
  TensorWriter(const StateView& view, std::vector<FilePlan> files);
  TensorWriter(const TensorWriter&) = delete;
  TensorWriter& operator=(const TensorWriter&) = delete;
  ~TensorWriter() = default;

  /// Of all that this rank contributes.
  Index snapshot_bytes() const;
  /// Copies that into host memory, from which write() then reads in place of the state.
  void take_snapshot(char* memory);

  /// Once only. Writes and syncs the files in `folder`, and returns their entries in the manifest.
  /// Collective: a failure to write on any rank is an Error on all.
  std::vector<Manifest::File> write(const HostGroup& world, const std::filesystem::path& folder);

 private:
  class OwnFiles;

  /// In the order in which the waves need them.
  template <class Visit>
  void for_each_held_parcel(const Visit& visit) const;
  void fetch(const Parcel& parcel, char* to);
  std::vector<HostGroup::Message> stage(const std::vector<Parcel>& parcels, bool are_own,
                                        char* space);
  void run_waves(const HostGroup& world, OwnFiles& files);

  /// Null once there is a snapshot.
  const StateView* view_;
  const char* snapshot_ = nullptr;
  int rank_;
  std::vector<FilePlan> files_;
  std::vector<int> writers_;
  std::map<Index, Wave> waves_;
};

}  // namespace lockstep::checkpoint
