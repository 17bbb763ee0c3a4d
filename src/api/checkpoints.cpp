#include "lockstep/checkpoints.hpp"

#include <algorithm>

#include "checkpoint/save.hpp"
#include "checkpoint/shared_folder.hpp"
#include "checkpoint/step_names.hpp"
#include "comm/activity.hpp"
#include "comm/background_work.hpp"
#include "io/file_lock.hpp"
#include "io/held_folder.hpp"
#include "io/new_file.hpp"
#include "runtime/runtime.hpp"

namespace lockstep {

namespace fs = std::filesystem;

class Checkpoints::Impl {
 public:
  Impl(World world, const fs::path& folder, Index keep) : world_(std::move(world)) {
    const SlowWork slow("a checkpoint");
    set_keep(keep);
    ranks().require_agreement({"the folder " + folder.string()});
    folder_ = ranks().run_and_sync_errors([&] { return checkpoint::tidy_path(folder); });
    checkpoint::make_shared_folder(ranks(), folder_);
    on_root([&] {
      if (!lock_.emplace(folder_ / ".lock").is_held())
        notify(fmt::format("{} cannot be locked, so keep other jobs out of it", folder_.string()));
      held_.emplace(folder_);
      steps_ = checkpoint::steps_in(folder_);
    });
    steps_.resize(ranks().all_gather(steps_.size()).front());
    ranks().broadcast_bytes(steps_.data(), bytes_of<Index>(std::ssize(steps_)));
    may_save_ = steps_.empty();
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    try {
      wait();
    } catch (const std::exception& error) {
      if (std::uncaught_exceptions() == 0) notify(error.what());
    }
  }

  void set_keep_every(Index period) {
    ranks().require_agreement({fmt::format("`period` = {}", period)});
    if (period < 0)
      throw OptionError(fmt::format("`period` cannot be {}", period), Reach::all_ranks);
    keep_every_ = period;
  }

  void set_keep(Index keep) {
    ranks().require_agreement({fmt::format("`keep` = {}", keep)});
    if (keep < 0) throw OptionError(fmt::format("`keep` cannot be {}", keep), Reach::all_ranks);
    keep_ = keep;
  }

  std::optional<Resumed> resume(ShardedAdamW& optimizer) {
    wait();
    std::string newest_fault;
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
      try {
        Resumed resumed{optimizer.load(path_of(*step)), *step};
        damaged_.insert(damaged_.end(), step.base(), steps_.end());
        steps_.erase(step.base(), steps_.end());
        may_save_ = true;
        return resumed;
      } catch (const CheckpointError& error) {
        if (newest_fault.empty()) newest_fault = error.what();
        if (std::next(step) == steps_.rend()) break;
        notify(fmt::format("the checkpoint of step {} is damaged, so the one before is tried: {}",
                           *step, error.what()));
      }
    }
    if (steps_.empty()) return std::nullopt;
    throw CheckpointError(fmt::format("no checkpoint in {} is whole, and starting afresh would "
                                      "bury them: {}",
                                      folder_.string(), newest_fault),
                          Reach::all_ranks);
  }

  void save(const ShardedAdamW& optimizer, Index step, std::string_view extra) {
    const SlowWork slow("a checkpoint");
    const DeviceScope scope(runtime_of(world_).device());
    write(*plan(optimizer, step, extra), step, expired_by(step), ranks());
  }

  bool save_in_background(const ShardedAdamW& optimizer, Index step, std::string_view extra) {
    const SlowWork slow("a checkpoint");
    const DeviceScope scope(runtime_of(world_).device());
    const std::shared_ptr<PlannedSave> save = plan(optimizer, step, extra);
    if (!ranks().job().allows_threads() || !reserve_snapshot(save->tensors().snapshot_bytes())) {
      write(*save, step, expired_by(step), ranks());
      return false;
    }
    if (!background_ranks_) background_ranks_ = ranks().split(0);
    ranks().run_and_sync_errors([&] { save->tensors().take_snapshot(snapshot_.as<char>()); });
    background_ = std::make_unique<BackgroundWork>([this, save, step, expired = expired_by(step)] {
      try {
        write(*save, step, expired, *background_ranks_);
      } catch (const Error& error) {
        throw Error(fmt::format("no checkpoint of step {}: {}", step, error.what()), error.reach());
      }
    });
    return true;
  }

  void wait() {
    if (const std::unique_ptr<BackgroundWork> work = std::move(background_)) work->finish();
    for (const std::string& notice : std::exchange(late_notices_, {})) notify(notice);
  }

  bool has_failed() const { return background_ && background_->has_failed(); }

 private:
  const HostGroup& ranks() const { return runtime_of(world_).world(); }
  void notify(const std::string& text) const { runtime_of(world_).notifier()(text); }
  fs::path path_of(Index step) const { return folder_ / checkpoint::name_for(step); }

  template <class Work>
  void on_root(const Work& work) const {
    ranks().run_and_sync_errors([&] {
      if (ranks().is_root()) work();
    });
  }

  std::unique_ptr<PlannedSave> plan(const ShardedAdamW& optimizer, Index step,
                                    std::string_view extra) {
    wait();
    ranks().require_agreement({fmt::format("a checkpoint of step {}", step)});
    on_root([&] {
      require<UsageError>(may_save_,
                          "{} holds checkpoints; resume() from them, or take another folder",
                          folder_.string());
      const Index least = steps_.empty() ? 0 : steps_.back() + 1;
      require<UsageError>(step >= least,
                          "the step of the next checkpoint must be at least {}, not {}", least,
                          step);
      require_in_place();
      make_room();
    });
    return optimizer.plan_save(path_of(step), extra);
  }

  void require_in_place() const {
    if (held_) held_->require_in_place();
  }

  /// Whether all ranks have the memory.
  bool reserve_snapshot(Index bytes) {
    const Runtime& runtime = runtime_of(world_);
    const auto on_all_ranks = [&](bool holds) {
      return std::ranges::min(ranks().all_gather(holds ? 1 : 0)) > 0;
    };
    if (!on_all_ranks(bytes <= snapshot_.bytes() || bytes <= runtime.host_bytes_free() / 2))
      return false;
    try {
      if (bytes > snapshot_.bytes()) snapshot_ = runtime.device().allocate_pinned(bytes);
    } catch (const Error&) {
      snapshot_ = {};  // A GPU's driver may refuse to pin so much.
    }
    return on_all_ranks(bytes <= snapshot_.bytes());
  }

  /// Those that are to go once the checkpoint of `step` is whole.
  std::vector<Index> expired_by(Index step) const {
    std::vector<Index> old = steps_;
    old.push_back(step);
    old.resize(keep_ > 0 ? std::max<Index>(0, std::ssize(old) - keep_) : 0);
    std::erase_if(old, [&](Index each) { return keep_every_ > 0 && each % keep_every_ == 0; });
    return old;
  }

  /// On either thread.
  void write(PlannedSave& save, Index step, const std::vector<Index>& expired,
             const HostGroup& group) {
    const SlowWork slow("a checkpoint");
    save.write(group, [this] { require_in_place(); });
    steps_.push_back(step);
    for (const Index old : expired) std::erase(steps_, old);
    group.run_and_sync_errors([&] {
      if (group.is_root()) std::ranges::for_each(expired, [this](Index old) { discard(old); });
    });
    if (BackgroundWork::current() == nullptr) wait();
  }

  /// Damaged checkpoints may yet be mended, but must not pass for the newest.
  void make_room() {
    for (; !damaged_.empty(); damaged_.pop_back()) {
      const fs::path path = path_of(damaged_.back());
      fs::path aside = path.string() + ".damaged";
      for (int copy = 2; fs::exists(aside); ++copy)
        aside = fmt::format("{}.damaged-{}", path.string(), copy);
      if (fs::exists(fs::symlink_status(path))) rename_path(path, aside);
    }
    for (const Index step : checkpoint::steps_in(folder_, draft_of("").string()))
      remove_path(draft_of(path_of(step)));
  }

  void discard(Index step) {
    try {
      retract(path_of(step));
    } catch (const Error& error) {
      late_notices_.push_back(fmt::format("an old checkpoint stays: {}", error.what()));
    }
  }

  World world_;
  fs::path folder_;
  Index keep_ = 0;
  Index keep_every_ = 0;
  std::optional<FileLock> lock_;
  std::optional<HeldFolder> held_;
  /// The same on all ranks.
  std::vector<Index> steps_;
  std::vector<Index> damaged_;
  bool may_save_ = false;

  /// The caller's notifier is for the caller's thread.
  std::vector<std::string> late_notices_;
  Buffer snapshot_;
  std::unique_ptr<HostGroup> background_ranks_;
  /// While it runs, it alone uses `steps_` and the three above.
  std::unique_ptr<BackgroundWork> background_;
};

Checkpoints::Checkpoints(const World& world, const fs::path& folder, Index keep)
    : impl_(std::make_unique<Impl>(world, folder, keep)) {}
Checkpoints::Checkpoints(Checkpoints&&) noexcept = default;
Checkpoints& Checkpoints::operator=(Checkpoints&&) noexcept = default;
Checkpoints::~Checkpoints() = default;

std::optional<Resumed> Checkpoints::resume(ShardedAdamW& optimizer) {
  return impl_->resume(optimizer);
}

void Checkpoints::save(const ShardedAdamW& optimizer, Index step, std::string_view extra) {
  impl_->save(optimizer, step, extra);
}

bool Checkpoints::save_in_background(const ShardedAdamW& optimizer, Index step,
                                     std::string_view extra) {
  return impl_->save_in_background(optimizer, step, extra);
}

void Checkpoints::wait() { impl_->wait(); }
bool Checkpoints::has_failed() const { return impl_->has_failed(); }
void Checkpoints::set_keep_every(Index period) { impl_->set_keep_every(period); }
void Checkpoints::set_keep(Index keep) { impl_->set_keep(keep); }

}  // namespace lockstep
