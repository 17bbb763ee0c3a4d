#include "checkpoint/tensor_writer.hpp"

#include <cstring>
#include <exception>
#include <map>
#include <optional>
#include <utility>

#include "comm/activity.hpp"
#include "core/cpu/cpu_device.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/new_file.hpp"

namespace lockstep::checkpoint {

/// This rank's files. After a failure it writes no more, and keeps that for finish(): the other
/// ranks still need this one's elements.
class TensorWriter::OwnFiles {
 public:
  void open(Index number, const std::filesystem::path& path, std::string_view header) {
    attempt([&] { files_.try_emplace(number, path).first->second.write(header); });
  }

  void write(const Wave& wave, const char* data) {
    // One write for each file.
    const char* unwritten = data;
    for (auto parcel = wave.own.begin(); parcel != wave.own.end();) {
      const Index number = parcel->file;
      std::size_t bytes = 0;
      for (; parcel != wave.own.end() && parcel->file == number; ++parcel) bytes += parcel->bytes();
      attempt([&] {
        files_.at(number).write({unwritten, bytes});
        files_.at(number).start_sync();
      });
      unwritten += bytes;
    }
    for (const Parcel& parcel : wave.own) {
      hasher_.add(std::exchange(data, data + parcel.bytes()), parcel.bytes());
      if (parcel.ends_item) checksums_ += hasher_.finish();
    }
  }

  /// Returns the checksums of the items that have elements, end to end.
  std::string finish() {
    for (auto& entry : files_) attempt([&] { entry.second.sync(); });
    if (failure_) std::rethrow_exception(failure_);
    return checksums_;
  }

 private:
  template <class Work>
  void attempt(const Work& work) {
    try {
      if (!failure_) work();
    } catch (const Error&) {
      failure_ = std::current_exception();
    }
    note_progress();
  }

  std::map<Index, NewFile> files_;
  Hasher hasher_;
  std::string checksums_;
  std::exception_ptr failure_;
};

TensorWriter::TensorWriter(const StateView& view, std::vector<FilePlan> files)
    : view_(&view),
      rank_(view.context().world.rank()),
      files_(std::move(files)),
      writers_(share_out(files_, view.context().world.size())) {
  WavePlanner planner(view.layout(), rank_, std::ssize(files_));
  for (Index number = 0; number < std::ssize(files_); ++number) {
    for (const Item& item : files_[number].items)
      planner.add(item, view.is_replicated(item.state), number, writers_[number]);
  }
  waves_ = planner.waves();
}

template <class Visit>
void TensorWriter::for_each_held_parcel(const Visit& visit) const {
  for (const auto& [number, wave] : waves_) {
    for (const Parcel& parcel : wave.own) {
      if (parcel.peer == rank_) visit(parcel);
    }
    for (const Parcel& parcel : wave.for_others) visit(parcel);
  }
}

Index TensorWriter::snapshot_bytes() const {
  Index bytes = 0;
  for_each_held_parcel([&](const Parcel& parcel) { bytes += parcel.bytes(); });
  return bytes;
}

void TensorWriter::take_snapshot(char* memory) {
  Stream& stream = view_->context().stream;
  const StreamGuard guard(stream);
  snapshot_ = memory;
  for_each_held_parcel(
      [&](const Parcel& parcel) { fetch(parcel, std::exchange(memory, memory + parcel.bytes())); });
  stream.synchronize();
  view_ = nullptr;
}

void TensorWriter::fetch(const Parcel& parcel, char* to) {
  if (view_ != nullptr) {
    view_->context().stream.copy(to, view_->view(parcel.item->state, parcel.elements).data,
                                 parcel.bytes());
  } else {
    std::memcpy(to, std::exchange(snapshot_, snapshot_ + parcel.bytes()), parcel.bytes());
  }
}

/// Lays the parcels end to end in `space`. Returns the messages that are then needed: to fill the
/// gaps, or to send the parcels off.
std::vector<HostGroup::Message> TensorWriter::stage(const std::vector<Parcel>& parcels,
                                                    bool are_own, char* space) {
  std::vector<HostGroup::Message> messages;
  for (const Parcel& parcel : parcels) {
    const bool travels = parcel.peer != rank_;
    if (travels) messages.push_back({parcel.peer, space, parcel.bytes()});
    if (!are_own || !travels) fetch(parcel, space);
    space += parcel.bytes();
  }
  return messages;
}

void TensorWriter::run_waves(const HostGroup& world, OwnFiles& files) {
  Index most = 0;
  for (const auto& [number, wave] : waves_)
    most = std::max(most, bytes_in(wave.own) + bytes_in(wave.for_others));
  const Buffer space = world.run_and_sync_errors([&] {
    return view_ != nullptr ? view_->context().device.allocate_pinned(most)
                            : allocate_host_memory(most);
  });
  std::optional<StreamGuard> guard;
  if (view_ != nullptr) guard.emplace(view_->context().stream);
  for (const auto& [number, wave] : waves_) {
    const auto incoming = stage(wave.own, true, space.as<char>());
    const auto outgoing = stage(wave.for_others, false, space.as<char>() + bytes_in(wave.own));
    if (view_ != nullptr) view_->context().stream.synchronize();
    world.batch_send_recv(outgoing, incoming, "an exchange of tensors");
    files.write(wave, space.as<char>());
  }
}

std::vector<Manifest::File> TensorWriter::write(const HostGroup& world,
                                                const std::filesystem::path& folder) {
  OwnFiles own;
  for (Index number = 0; number < std::ssize(files_); ++number) {
    if (writers_[number] == rank_)
      own.open(number, folder / files_[number].name, files_[number].header);
  }
  run_waves(world, own);
  const std::vector<std::string> checksums =
      world.all_gather(world.run_and_sync_errors([&] { return own.finish(); }));

  std::vector<Manifest::File> entries;
  std::vector<std::size_t> taken(world.size());
  for (const FilePlan& file : files_) {
    const int writer = writers_[entries.size()];
    entries.push_back({file.name, file.bytes, std::ssize(file.header), hash_of(file.header)});
    for (const Item& item : file.items) {
      entries.back().checksums[item.heading.name] =
          item.bytes() == 0
              ? hash_of({})
              : checksums[writer].substr(Hasher::kDigits * taken[writer]++, Hasher::kDigits);
    }
  }
  return entries;
}

}  // namespace lockstep::checkpoint
