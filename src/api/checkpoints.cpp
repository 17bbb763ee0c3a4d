#include "lockstep/checkpoints.hpp"

#include "checkpoint/shared_folder.hpp"
#include "checkpoint/step_names.hpp"
#include "comm/activity.hpp"
#include "io/file_lock.hpp"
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
      steps_ = checkpoint::steps_in(folder_);
    });
    steps_.resize(ranks().all_gather(steps_.size()).front());
    ranks().broadcast_bytes(steps_.data(), bytes_of<Index>(std::ssize(steps_)));
    may_save_ = steps_.empty();
  }

  void set_keep(Index keep) {
    ranks().require_agreement({fmt::format("`keep` = {}", keep)});
    if (keep < 0) throw OptionError(fmt::format("`keep` cannot be {}", keep), Reach::all_ranks);
    keep_ = keep;
  }

  std::optional<Resumed> resume(ShardedAdamW& optimizer) {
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
    ranks().require_agreement({fmt::format("a checkpoint of step {}", step)});
    on_root([&] {
      require<UsageError>(may_save_,
                          "{} holds checkpoints; resume() from them, or take another folder",
                          folder_.string());
      const Index least = steps_.empty() ? 0 : steps_.back() + 1;
      require<UsageError>(step >= least,
                          "the step of the next checkpoint must be at least {}, not {}", least,
                          step);
      make_room();
    });
    optimizer.save(path_of(step), extra);
    steps_.push_back(step);
    for (; keep_ > 0 && std::ssize(steps_) > keep_; steps_.erase(steps_.begin()))
      on_root([&] { discard(steps_.front()); });
  }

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

  void discard(Index step) const {
    try {
      retract(path_of(step));
    } catch (const Error& error) {
      notify(fmt::format("an old checkpoint stays: {}", error.what()));
    }
  }

  World world_;
  fs::path folder_;
  Index keep_ = 0;
  std::optional<FileLock> lock_;
  /// The same on all ranks.
  std::vector<Index> steps_;
  std::vector<Index> damaged_;
  bool may_save_ = false;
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

void Checkpoints::set_keep(Index keep) { impl_->set_keep(keep); }

}  // namespace lockstep
