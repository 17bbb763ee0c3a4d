#include "optim/verify/replica_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"

namespace lockstep {
namespace {

struct Replica {
  std::string name;
  std::string hash;
};

class DeviceHasher {
 public:
  explicit DeviceHasher(Stream& stream) : stream_(stream) {}

  std::string hash(TensorView view) {
    for (Index done = 0; done < view.bytes(); done += std::ssize(chunk_)) {
      const Index bytes = std::min(std::ssize(chunk_), view.bytes() - done);
      stream_.copy_now(chunk_.data(), view.as<std::byte>() + done, bytes);
      hasher_.add(chunk_.data(), bytes);
      note_progress();
    }
    return hasher_.finish();
  }

 private:
  Stream& stream_;
  Hasher hasher_;
  std::vector<std::byte> chunk_ = std::vector<std::byte>(Index{1} << 20);
};

std::vector<Replica> hash_replicas(const StateView& view) {
  const ParamLayout& layout = view.layout();
  DeviceHasher hasher(view.context().stream);
  std::vector<Replica> replicas;
  for (ParamId id = 0; id < layout.tensor_count(); ++id) {
    const std::string& name = layout.tensors()[id].name;
    const Range elements = layout.elements_of(id);
    replicas.push_back({"the weights of " + name, hasher.hash(view.weights(id, elements))});
    for (const NamedState& state : state_of(layout, id)) {
      if (!view.is_replicated(state) || view.is_weights(state)) continue;
      replicas.push_back({fmt::format("the values of {} of {}", state.description, name),
                          hasher.hash(view.view(state, elements))});
    }
  }
  const StepCounters counters = view.counts().counters();
  replicas.push_back(
      {"the counts or the loss scale",
       hash_of(fmt::format("{} {} {} {} {}", counters.updates, counters.skips, counters.clean_steps,
                           counters.loss_scale, fmt::join(view.counts().update_counts(), " ")))});
  return replicas;
}

/// "on rank 2 differ from those on ranks 0, 1", with the most common hash last; or nothing.
std::string describe_split(const std::vector<std::string>& hashes) {
  std::map<std::string, int> votes;
  for (const std::string& hash : hashes) ++votes[hash];
  if (votes.size() == 1) return {};
  const std::string& common =
      *std::ranges::max_element(hashes, {}, [&](const std::string& hash) { return votes[hash]; });
  std::vector<int> many;
  std::vector<int> few;
  for (int rank = 0; rank < std::ssize(hashes); ++rank)
    (hashes[rank] == common ? many : few).push_back(rank);
  return fmt::format("on {} differ from those on {}", name_ranks(few), name_ranks(many));
}

}  // namespace

void compare_replicas(const StateView& view) {
  const HostGroup& world = view.context().world;
  if (world.size() == 1) return;
  const SlowWork slow("a comparison of replicas");
  const std::vector<Replica> replicas = hash_replicas(view);
  std::string all;
  for (const Replica& replica : replicas) all += replica.hash;
  if (describe_split(world.all_gather(hash_of(all))).empty()) return;

  for (const auto& [name, hash] : replicas) {
    const std::string split = describe_split(world.all_gather(hash));
    if (split.empty()) continue;
    throw Error(
        fmt::format("the ranks' copies have parted {}: {} {}", current_moment(), name, split),
        Reach::all_ranks);
  }
}

}  // namespace lockstep
