#include "checkpoint/checkpoint.hpp"
#include "checkpoint/shared_folder.hpp"
#include "checkpoint/tensor_writer.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"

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
    manifest.parameters[tensor.name] = {tensor.shape, updates[id], norms[id]};
    ++id;
  }
  return manifest;
}

}  // namespace

void save(const StateView& view, const std::filesystem::path& path, const Settings& settings,
          std::string_view extra) {
  const HostGroup& world = view.context().world;
  const SlowWork slow("a checkpoint");

  const std::filesystem::path target = world.run_and_sync_errors([&] { return tidy_path(path); });
  const std::filesystem::path draft = draft_of(target);
  const std::vector<FilePlan> files = world.run_and_sync_errors([&] {
    if (world.is_root()) {
      std::error_code unreadable;  // Making the draft will name the cause.
      require<UsageError>(!exists(symlink_status(target, unreadable)),
                          "{} exists, and a checkpoint never replaces another", target.string());
      if (exists(draft, unreadable)) remove_path(draft);
    }
    require(extra.size() <= kLongestExtra, "a checkpoint takes at most 1 GiB of extra bytes");
    return plan_files(view.layout());
  });
  make_shared_folder(world, draft);

  try {
    Manifest manifest = describe_state(view, settings);
    manifest.files = write_tensors(view, files, draft);
    manifest.extra_checksum = hash_of(extra);
    world.run_and_sync_errors([&] {
      if (!world.is_root()) return;
      write_new_file(draft / kExtraFile, extra);
      note_progress();
      write_new_file(draft / kManifestFile, text_of(manifest));
      note_progress();
      publish(target);
    });
  } catch (const Error& error) {
    std::error_code ignored;  // The next save removes what is left.
    if (world.is_root() && error.reach() == Reach::all_ranks) remove_all(draft, ignored);
    throw;
  }
}

}  // namespace lockstep::checkpoint
