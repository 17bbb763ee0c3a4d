#include "checkpoint/shared_folder.hpp"

#include <unistd.h>

#include <chrono>
#include <random>
#include <thread>

#include "core/error.hpp"
#include "core/stopwatch.hpp"
#include "io/new_file.hpp"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

void require_sight_of(const fs::path& token) {
  // A network file system may be slow to show a new entry.
  constexpr double kPatience = 2;
  for (const Stopwatch waited; access(token.c_str(), F_OK) != 0;) {
    require(waited.seconds() < kPatience,
            "not all ranks can see {}; checkpoints need a file system that they share",
            token.parent_path().string());
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  require(access(token.parent_path().c_str(), W_OK) == 0, "not all ranks may write to {}",
          token.parent_path().string());
}

}  // namespace

void make_shared_folder(const HostGroup& world, const fs::path& folder) {
  const fs::path token =
      folder / world.broadcast(fmt::format(".seen-{}-{:x}", getpid(), std::random_device()()));
  std::error_code ignored;
  std::vector<fs::path> made;
  try {
    world.run_and_sync_errors([&] {
      if (!world.is_root()) return;
      for (fs::path path = folder;
           !path.empty() && !fs::exists(path, ignored) && path != path.parent_path();
           path = path.parent_path())
        made.push_back(path);
      make_folder(folder);
      const NewFile empty(token);
    });
    world.run_and_sync_errors([&] { require_sight_of(token); });
  } catch (const Error&) {
    if (world.is_root()) fs::remove(token, ignored);
    for (const fs::path& path : made) fs::remove(path, ignored);
    throw;
  }
  if (world.is_root()) fs::remove(token, ignored);
}

fs::path tidy_path(const fs::path& path) {
  require(!path.empty(), "the path of a checkpoint is empty");
  return path.has_filename() ? path : path.parent_path();
}

}  // namespace lockstep::checkpoint
