#include "checkpoint/tensor_writer.hpp"

#include <exception>
#include <map>
#include <utility>

#include "checkpoint/waves.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"

namespace lockstep::checkpoint {
namespace {

/// This rank's files. After a failure it writes no more, and keeps that for finish(): the other
/// ranks still need this one's elements.
class OwnFiles {
 public:
  void open(Index number, const std::filesystem::path& path, std::string_view header) {
    attempt([&] { files_.try_emplace(number, path).first->second.write(header); });
  }

  void write(const Wave& wave, const char* data, const ParamLayout& layout) {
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
      if (parcel.elements.end == layout.elements_of(parcel.item->state.id).end)
        checksums_ += hasher_.finish();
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

/// Lays the parcels end to end in `space`. Returns the messages that are then needed: to fill the
/// gaps, or to send the parcels off.
std::vector<HostGroup::Message> stage(const StateView& view, const std::vector<Parcel>& parcels,
                                      bool are_own, char* space) {
  std::vector<HostGroup::Message> messages;
  for (const Parcel& parcel : parcels) {
    const bool travels = parcel.peer != view.context().world.rank();
    if (travels) messages.push_back({parcel.peer, space, parcel.bytes()});
    if (!are_own || !travels) {
      const TensorView held = view.view(parcel.item->state, parcel.elements);
      view.context().stream.copy(space, held.data, parcel.bytes());
    }
    space += parcel.bytes();
  }
  return messages;
}

void run_waves(const StateView& view, const std::map<Index, Wave>& waves, OwnFiles& files) {
  const StepContext& context = view.context();
  Index most = 0;
  for (const auto& [number, wave] : waves)
    most = std::max(most, bytes_in(wave.own) + bytes_in(wave.for_others));
  const Buffer space =
      context.world.run_and_sync_errors([&] { return context.device.allocate_pinned(most); });
  const StreamGuard guard(context.stream);
  for (const auto& [number, wave] : waves) {
    const auto incoming = stage(view, wave.own, true, space.as<char>());
    const auto outgoing =
        stage(view, wave.for_others, false, space.as<char>() + bytes_in(wave.own));
    context.stream.synchronize();
    context.world.batch_send_recv(outgoing, incoming, "an exchange of tensors");
    files.write(wave, space.as<char>(), view.layout());
  }
}

}  // namespace

std::vector<Manifest::File> write_tensors(const StateView& view, const std::vector<FilePlan>& files,
                                          const std::filesystem::path& folder) {
  const HostGroup& world = view.context().world;
  const std::vector<int> writers = share_out(files, world.size());
  WavePlanner planner(view.layout(), world.rank(), std::ssize(files));
  OwnFiles own;
  for (Index number = 0; number < std::ssize(files); ++number) {
    const FilePlan& file = files[number];
    for (const Item& item : file.items)
      planner.add(item, view.is_replicated(item.state), number, writers[number]);
    if (writers[number] == world.rank()) own.open(number, folder / file.name, file.header);
  }
  run_waves(view, planner.waves(), own);
  const std::vector<std::string> checksums =
      world.all_gather(world.run_and_sync_errors([&] { return own.finish(); }));

  std::vector<Manifest::File> entries;
  std::vector<std::size_t> taken(world.size());
  for (const FilePlan& file : files) {
    const int writer = writers[entries.size()];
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
