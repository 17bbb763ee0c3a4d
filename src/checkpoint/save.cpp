#include "checkpoint/save.hpp"

#include <utility>

#include "checkpoint/shared_folder.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/new_file.hpp"

namespace lockstep::checkpoint {
namespace {

Manifest describe_state(const StateView& view, const Settings& settings) {
  Manifest manifest;
  manifest.counters = view.counts().counters();
  manifest.has_dynamic_scale = view.counts().loss_scaling().dynamic;
  manifest.history = view.counts().history();
  manifest.settings = settings;
  const std::vector<std::uint64_t> updates = view.counts().update_counts();
  const std::vector<double> norms = view.counts().usual_norms();
  for (std::size_t id = 0; const TensorPlan& tensor : view.layout().tensors()) {
    if (tensor.saved) manifest.parameters[tensor.name] = {tensor.shape, updates[id], norms[id]};
    ++id;
  }
  return manifest;
}

}  // namespace

std::unique_ptr<PlannedSave> plan_save(const StateView& view, const std::filesystem::path& path,
                                       const Settings& settings, std::string_view extra) {
  const HostGroup& world = view.context().world;
  return world.run_and_sync_errors([&] {
    require(extra.size() <= kLongestExtra, "a checkpoint takes at most 1 GiB of extra bytes");
    return std::make_unique<PlannedSave>(view, tidy_path(path), describe_state(view, settings),
                                         world.is_root() ? extra : "");
  });
}

}  // namespace lockstep::checkpoint

namespace lockstep {

PlannedSave::PlannedSave(const StateView& view, std::filesystem::path target,
                         checkpoint::Manifest manifest, std::string_view extra)
    : target_(std::move(target)),
      manifest_(std::move(manifest)),
      extra_(extra),
      tensors_(view, checkpoint::plan_files(view.layout())) {}

void PlannedSave::write(const HostGroup& world, const std::function<void()>& may_publish) {
  const SlowWork slow("a checkpoint");
  const std::filesystem::path draft = draft_of(target_);
  world.run_and_sync_errors([&] {
    if (!world.is_root()) return;
    std::error_code unreadable;  // Making the draft will name the cause.
    require<UsageError>(!exists(symlink_status(target_, unreadable)),
                        "{} exists, and a checkpoint never replaces another", target_.string());
    if (exists(draft, unreadable)) remove_path(draft);
  });
  checkpoint::make_shared_folder(world, draft);

  try {
    manifest_.files = tensors_.write(world, draft);
    manifest_.extra_checksum = hash_of(extra_);
    world.run_and_sync_errors([&] {
      if (!world.is_root()) return;
      write_new_file(draft / checkpoint::kExtraFile, extra_);
      note_progress();
      write_new_file(draft / checkpoint::kManifestFile, text_of(manifest_));
      note_progress();
      may_publish();
      publish(target_);
    });
  } catch (const Error& error) {
    std::error_code ignored;  // The next save removes what is left.
    if (world.is_root() && error.reach() == Reach::all_ranks) remove_all(draft, ignored);
    throw;
  }
}

}  // namespace lockstep
