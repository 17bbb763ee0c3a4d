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
  /// Only ranks with the same shard have the same.
  bool is_shard = false;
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
    if (view.has_whole_weights(id))
      replicas.push_back({"the weights of " + name, hasher.hash(view.weights(id, elements))});
    for (const NamedState& state : state_of(layout, id)) {
      const bool is_shard = !view.is_replicated(state);
      if (view.is_weights(state) || (is_shard && layout.all_ranks() == layout.ranks())) continue;
      std::string hashes;
      for (const Piece& piece : view.held_pieces(id, elements.size()))
        hashes += hasher.hash(view.view(state, piece.elements));
      replicas.push_back({fmt::format("the values of {} of {}", state.description, name),
                          hash_of(hashes), is_shard});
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
std::string describe_split(const std::vector<std::string>& hashes, int first, int stride) {
  std::map<std::string, int> votes;
  for (int rank = first; rank < std::ssize(hashes); rank += stride) ++votes[hashes[rank]];
  if (votes.size() == 1) return {};
  const std::string& common =
      *std::ranges::max_element(hashes, {}, [&](const std::string& hash) { return votes[hash]; });
  std::vector<int> many;
  std::vector<int> few;
  for (int rank = first; rank < std::ssize(hashes); rank += stride)
    (hashes[rank] == common ? many : few).push_back(rank);
  return fmt::format("on {} differ from those on {}", name_ranks(few), name_ranks(many));
}

/// The same, among any ranks that should have the same. Collective.
std::string find_split(const StateView& view, const std::string& hash, bool is_shard) {
  const std::vector<std::string> hashes = view.context().world.all_gather(hash);
  const int stride = is_shard ? view.layout().ranks() : 1;
  std::string split;
  for (int first = 0; first < stride && split.empty(); ++first)
    split = describe_split(hashes, first, stride);
  return split;
}

}  // namespace

void compare_replicas(const StateView& view) {
  const HostGroup& world = view.context().world;
  if (world.size() == 1) return;
  const SlowWork slow("a comparison of replicas");
  const std::vector<Replica> replicas = hash_replicas(view);
  std::string whole;
  std::string shards;
  for (const Replica& replica : replicas) (replica.is_shard ? shards : whole) += replica.hash;
  if (find_split(view, hash_of(whole), false).empty() &&
      (shards.empty() || find_split(view, hash_of(shards), true).empty()))
    return;

  for (const auto& [name, hash, is_shard] : replicas) {
    const std::string split = find_split(view, hash, is_shard);
    if (split.empty()) continue;
    throw Error(
        fmt::format("the ranks' copies have parted {}: {} {}", current_moment(), name, split),
        Reach::all_ranks);
  }
}

}  // namespace lockstep
