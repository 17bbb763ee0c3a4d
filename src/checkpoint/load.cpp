#include <algorithm>

#include "checkpoint/catalog.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/verify.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "io/input_file.hpp"
#include "optim/option_checks.hpp"

namespace lockstep::checkpoint {
namespace {

/// Each rank reads just the elements that it holds.
class StateReader {
 public:
  StateReader(const StateView& view, Wanted wanted)
      : view_(view),
        context_(view.context()),
        on_host_(context_.device.allocate_pinned(kLongestRead)),
        on_device_(context_.device.allocate(kLongestRead)) {
    for (const Item& item : items_of(view.layout())) {
      if (wanted == Wanted::all_state || item.state.is_master())
        items_.emplace(item.heading.name, item);
    }
  }

  bool needs(const Manifest::File& listed) const {
    return std::ranges::any_of(listed.checksums, [&](const auto& entry) {
      if (!items_.contains(entry.first)) return false;
      const ParamId id = items_.at(entry.first).state.id;
      return !view_.pieces_to_load(id, view_.layout().elements_of(id).size()).empty();
    });
  }

  void read(const Manifest::File& listed, const InputFile& file, const Entries& entries) const {
    for (const auto& entry : listed.checksums) {
      if (items_.contains(entry.first)) read(items_.at(entry.first), file, entries.at(entry.first));
    }
  }

 private:
  void read(const Item& item, const InputFile& file, const SafetensorsReader::Entry& entry) const {
    const ParamLayout& layout = view_.layout();
    const DType dtype = dtype_named(entry.dtype).value_or(DType::fp32);
    for (const Piece& piece :
         view_.pieces_to_load(item.state.id, kLongestRead / size_of(DType::fp32))) {
      const TensorView stored = flat_view(on_device_.data(), dtype, piece.elements.size());
      const Index first =
          entry.bytes.begin +
          (piece.elements.begin - layout.elements_of(item.state.id).begin) * size_of(dtype);
      file.read({first, first + stored.bytes()}, on_host_.data());
      context_.stream.copy_now(stored.data, on_host_.data(), stored.bytes());
      view_.assign(item.state, piece.elements, stored);
      note_progress();
    }
  }

  const StateView& view_;
  const StepContext& context_;
  std::map<std::string, Item> items_;
  Buffer on_host_;
  Buffer on_device_;
  StreamGuard guard_{context_.stream};
};

StepCounters counters_for(const Manifest& manifest, const LossScaling& scaling) {
  StepCounters counters = manifest.counters;
  const bool goes_on = scaling.dynamic && manifest.has_dynamic_scale;
  counters.loss_scale = static_cast<float>(
      goes_on ? std::clamp<double>(counters.loss_scale, scaling.floor, scaling.ceiling)
              : first_scale(scaling));
  return counters;
}

std::vector<std::string> changes_between(const Settings& before, const Settings& now) {
  std::vector<std::string> changes;
  for (const auto& [name, value] : now) {
    const auto old = before.find(name);
    if (old != before.end() && old->second != value)
      changes.push_back(fmt::format("{} was {}, and is now {}", name, old->second, value));
  }
  return changes;
}

Verified read_state(const StateView& view, const std::filesystem::path& path, Wanted wanted) {
  const HostGroup& world = view.context().world;
  const SlowWork slow("the loading of a checkpoint");
  const auto reader =
      world.run_and_sync_errors([&] { return std::make_unique<const StateReader>(view, wanted); });
  // Nothing is changed until every byte has been vouched for.
  Verified verified = verify(world, path, view.layout(), wanted,
                             [&](const Manifest::File& file) { return reader->needs(file); });
  const Manifest& manifest = verified.manifest;

  world.run_and_sync_errors([&] {
    try {
      for (std::size_t number = 0; number < manifest.files.size(); ++number) {
        const Manifest::File& file = manifest.files[number];
        if (reader->needs(file))
          reader->read(file, InputFile(path / file.name), verified.entries[number]);
      }
    } catch (const InputError& error) {
      throw Error(error.what());  // By now the state has changed.
    }
  });
  return verified;
}

}  // namespace

void load_weights(const StateView& view, const std::filesystem::path& path) {
  read_state(view, path, Wanted::weights);
}

Loaded load(const StateView& view, const std::filesystem::path& path, const Settings& settings) {
  const Verified verified = read_state(view, path, Wanted::all_state);
  const Manifest& manifest = verified.manifest;
  std::vector<std::uint64_t> updates;
  std::vector<double> norms;
  for (const TensorPlan& tensor : view.layout().tensors()) {
    const auto stored = tensor.saved ? manifest.parameters.at(tensor.name) : Manifest::Parameter{};
    updates.push_back(stored.updates);
    norms.push_back(stored.usual_norm);
  }
  view.counts().restore_norms(manifest.history, norms);
  view.counts().restore(counters_for(manifest, view.counts().loss_scaling()), updates);
  return {verified.extra, changes_between(manifest.settings, settings)};
}

}  // namespace lockstep::checkpoint
