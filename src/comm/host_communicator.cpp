#include "comm/host_communicator.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "comm/message_exchange.hpp"
#include "comm/shm/shared_barrier.hpp"
#include "comm/shm/shared_window.hpp"
#include "core/cpu/cpu_device.hpp"
#include "core/cpu/cpu_stream.hpp"
#include "kernels/cpu/kernels.hpp"

namespace lockstep {
namespace {

std::vector<int> group_of(const HostGroup& world, int group_size) {
  const std::vector<int>& host = world.host_ranks();
  if (group_size == 0) return host;
  const Index index = std::ranges::find(host, world.rank()) - host.begin();
  const Range members = piece_of({0, std::ssize(host)}, group_size, index / group_size);
  return {host.begin() + members.begin, host.begin() + members.end};
}

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(const HostGroup& world, HostTransport transport, Notify notify)
      : world_(world),
        notify_(std::move(notify)),
        group_(group_of(world, transport.group_size)),
        messages_(world),
        terms_(world.size()) {
    // Each rank starts with a different peer, so that no rank is everybody's first.
    for (int distance = 1; distance < world.size(); ++distance) {
      const int peer = (world.rank() + distance) % world.size();
      all_peers_.push_back(peer);
      (std::ranges::binary_search(group_, peer) ? near_peers_ : far_peers_).push_back(peer);
    }
    const std::vector<std::size_t> sizes = world.all_gather(group_.size());
    const std::vector<Index> places =
        world.all_gather<Index>(std::ranges::find(group_, world.rank()) - group_.begin());
    if (group_.size() > 1 && !far_peers_.empty() &&
        std::ranges::count(sizes, group_.size()) == world.size()) {
      counterparts_.resize(group_.size());
      for (int rank = 0; rank < world.size(); ++rank) counterparts_[places[rank]].push_back(rank);
      own_place_ = places[world.rank()];
      std::ranges::copy_if(far_peers_, std::back_inserter(far_counterparts_),
                           [&](int peer) { return places[peer] == own_place_; });
    }
    if (std::ranges::max(sizes) > 1) {
      try_sharing([&] { barrier_.emplace(world, group_); });
    }
  }

  Buffer allocate(Index bytes) override {
    Buffer shared = try_window(bytes, SharedWindow::Segments::one_each);
    return shared.bytes() > 0 ? std::move(shared) : allocate_host_memory(bytes);
  }

  Buffer allocate_common(Index bytes) override {
    return far_peers_.empty() ? try_window(bytes, SharedWindow::Segments::one_for_all) : Buffer();
  }

  void reduce_scatter(TensorView data, Stream& stream) override {
    launch(operand_of(data, world_.size(), stream), stream, &HostCommunicator::reduce_pieces);
  }

  bool try_reduce_scatter_and_analyse(TensorView data, const AnalyseArgs& own,
                                      Stream& stream) override {
    const Operand operand = operand_of(data, world_.size(), stream);
    if (world_.size() == 1 || sums_in_two_levels(operand)) return false;
    launch(operand, stream, &HostCommunicator::reduce_and_analyse_pieces, own);
    return true;
  }

  void all_gather(TensorView data, Stream& stream) override {
    launch(operand_of(data, world_.size(), stream), stream, &HostCommunicator::all_gather_pieces);
  }

  void all_reduce(TensorView data, Stream& stream) override {
    reduce_scatter(data, stream);
    all_gather(data, stream);
  }

  void all_to_all(TensorView data, TensorView received, Stream& stream) override {
    require_apart(data, received);
    const Operand operand = operand_of(data, world_.size(), stream);
    const Index own = world_.rank() * operand.piece_bytes;
    stream.copy(received.as<std::byte>() + own, operand.data + own, operand.piece_bytes);
    launch(operand, stream, &HostCommunicator::all_to_all_pieces, received.as<std::byte>());
  }

  void broadcast(TensorView data, int root, Stream& stream) override {
    require_root(root, world_.size());
    launch(operand_of(data, 1, stream), stream, &HostCommunicator::broadcast_piece, root);
  }

  void send_recv(std::span<const Transfer> sends, std::span<const Transfer> receives,
                 Stream& stream) override {
    if (sends.empty() && receives.empty()) return;
    CpuStream::launch(stream, [=, this] { messages_.send_recv(sends, receives); });
  }

  std::string transport() const override {
    if (world_.size() == 1) return "none";
    if (!barrier_ || fell_back_) return "messages";
    return far_peers_.empty() ? "shared memory" : "shared memory and messages";
  }

  Index staging_bytes() const override { return messages_.staging_bytes(); }

 private:
  /// The data of one collective.
  struct Operand {
    std::byte* data;
    DType dtype;
    Index piece_bytes;
    /// The window that holds it, and where; or null.
    const SharedWindow* window;
    Index offset;
    int threads;

    std::byte* piece(int rank) const { return data + rank * piece_bytes; }
    /// Piece `rank` of the copy that `peer` has.
    const std::byte* piece_at(int peer, int rank) const {
      return window->segment(peer) + offset + rank * piece_bytes;
    }
  };

  template <class Attempt>
  void try_sharing(const Attempt& attempt) {
    try {
      attempt();
    } catch (const Error& error) {
      if (error.reach() != Reach::all_ranks) throw;
      if (!std::exchange(fell_back_, true)) {
        notify_(fmt::format("{}; falling back to messages, which are slower", error.what()));
      }
    }
  }

  Buffer try_window(Index bytes, SharedWindow::Segments segments) {
    const Index offset = stagger_of(std::ssize(windows_));
    std::shared_ptr<SharedWindow> window;
    if (barrier_ && bytes > 0) {
      try_sharing([&] {
        window = std::make_shared<SharedWindow>(world_, group_, offset + bytes, segments);
      });
    }
    if (!window) return {};
    std::erase_if(windows_, [](const auto& old) { return old.expired(); });
    windows_.push_back(window);
    return {window->segment(world_.rank()) + offset, bytes,
            [window](void*) mutable { window.reset(); }};
  }

  Operand operand_of(TensorView data, int pieces, const Stream& stream) const {
    const Index piece_bytes = require_pieces(data, pieces) * size_of(data.dtype);
    Operand operand{data.as<std::byte>(),         data.dtype, piece_bytes, nullptr, 0,
                    CpuStream::threads_of(stream)};
    for (const auto& candidate : windows_) {
      const auto window = candidate.lock();
      if (!window) continue;
      const std::byte* own = window->segment(world_.rank());
      if (std::less{}(operand.data, own) || !std::less{}(operand.data, own + window->bytes()))
        continue;
      operand.window = window.get();
      operand.offset = operand.data - own;
    }
    return operand;
  }

  template <class Collective, class... Extra>
  void launch(const Operand& operand, Stream& stream, Collective collective, Extra... extra) {
    if (world_.size() == 1 || operand.piece_bytes == 0) return;
    CpuStream::launch(stream, [=, this] { (this->*collective)(operand, extra...); });
  }

  std::span<const int> message_peers(const Operand& operand) const {
    return operand.window != nullptr ? far_peers_ : all_peers_;
  }

  std::span<const int> memory_peers(const Operand& operand) const {
    return operand.window != nullptr ? near_peers_ : std::span<const int>();
  }

  /// Exchanges with the message peers by `route`, and calls `use` on each chunk of a piece while
  /// the memory peers' data stands still.
  template <class Route, class Use>
  void exchange(const Operand& operand, const char* operation, const Route& route, const Use& use) {
    const auto meet_group = [&] {
      if (operand.window != nullptr && barrier_) barrier_->arrive_and_wait(operation);
    };
    meet_group();  // Their data is ready.
    if (operand.window != nullptr && operand.window->is_common()) return;
    messages_.run(message_peers(operand), operand.piece_bytes, operation, route, use);
    meet_group();  // They are done with ours.
  }

  bool has_two_levels(const Operand& operand) const {
    return !counterparts_.empty() && operand.window != nullptr && barrier_;
  }

  void meet_host(const char* operation) {
    if (barrier_) barrier_->arrive_and_wait(operation);
  }

  void add_terms(const Operand& operand, std::size_t count, std::byte* sum, Index bytes) const {
    cpu::sum_arrays(std::span(terms_).first(count),
                    flat_view(sum, operand.dtype, bytes / size_of(operand.dtype)), operand.threads);
  }

  /// Each rank sums its counterparts' pieces over its host, and then sends each of them one
  /// message.
  void reduce_in_two_levels(const Operand& operand) {
    constexpr const char* kOperation = "a reduce-scatter";
    const std::vector<int>& counterparts = counterparts_[own_place_];
    meet_host(kOperation);  // Their data is ready.
    for (const int owner : counterparts) {
      std::ranges::transform(group_, terms_.begin(),
                             [&](int peer) { return operand.piece_at(peer, owner); });
      add_terms(operand, group_.size(), operand.piece(owner), operand.piece_bytes);
    }
    const auto route = [&](int peer, Range chunk) -> MessageExchange::Ends {
      return {operand.piece(peer) + chunk.begin, messages_.staging(peer, chunk)};
    };
    messages_.run(far_counterparts_, operand.piece_bytes, kOperation, route, [&](Range chunk) {
      std::byte* sum = operand.piece(world_.rank()) + chunk.begin;
      std::ranges::transform(counterparts, terms_.begin(), [&](int peer) {
        return peer == world_.rank() ? sum : messages_.staging(peer, chunk);
      });
      add_terms(operand, counterparts.size(), sum, chunk.size());
    });
    meet_host(kOperation);  // They are done with ours.
  }

  template <class Route>
  void all_gather_in_two_levels(const Operand& operand, const Route& route) {
    constexpr const char* kOperation = "an all-gather";
    messages_.run(far_counterparts_, operand.piece_bytes, kOperation, route,
                  [](Range /*chunk*/) {});
    meet_host(kOperation);  // Each has its counterparts' pieces.
    for (Index place = 0; place < std::ssize(group_); ++place) {
      if (place == own_place_) continue;
      for (const int owner : counterparts_[place])
        std::memcpy(operand.piece(owner), operand.piece_at(group_[place], owner),
                    operand.piece_bytes);
    }
    meet_host(kOperation);  // They are done with ours.
  }

  /// A host's sum of 16-bit values would be rounded on its way.
  bool sums_in_two_levels(const Operand& operand) const {
    return has_two_levels(operand) && size_of(operand.dtype) > 2;
  }

  void reduce_pieces(const Operand& operand) {
    if (sums_in_two_levels(operand)) return reduce_in_two_levels(operand);
    reduce_flat(operand, [&](std::byte* sum, Range chunk) {
      add_terms(operand, terms_.size(), sum, chunk.size());
    });
  }

  /// Chunks end where blocks do, since a piece starts at a multiple of kBlockSize.
  void reduce_and_analyse_pieces(const Operand& operand, AnalyseArgs own) {
    const Index width = size_of(operand.dtype);
    const Index origin = own.gradients.origin + world_.rank() * operand.piece_bytes / width;
    Index first = 0;
    reduce_flat(operand, [&](std::byte* sum, Range chunk) {
      Index end = first;
      while (end < own.blocks.count && own.blocks[end].position < origin + chunk.end / width) ++end;
      cpu::sum_and_analyse(terms_,
                           {{own.blocks.table + first, end - first},
                            {sum, operand.dtype, origin + chunk.begin / width},
                            own.stats + first},
                           operand.threads);
      first = end;
    });
  }

  /// Calls add(where the sum goes, chunk) once `terms_` has each rank's term of that chunk.
  template <class Add>
  void reduce_flat(const Operand& operand, const Add& add) {
    const int self = world_.rank();
    const auto route = [&](int peer, Range chunk) -> MessageExchange::Ends {
      return {operand.piece(peer) + chunk.begin, messages_.staging(peer, chunk)};
    };
    const auto add_up = [&](Range chunk) {
      std::byte* sum = operand.piece(self) + chunk.begin;
      terms_[self] = sum;
      for (const int peer : message_peers(operand)) terms_[peer] = messages_.staging(peer, chunk);
      for (const int peer : memory_peers(operand))
        terms_[peer] = operand.piece_at(peer, self) + chunk.begin;
      add(sum, chunk);
    };
    exchange(operand, "a reduce-scatter", route, add_up);
  }

  void all_gather_pieces(const Operand& operand) {
    const auto route = [&](int peer, Range chunk) -> MessageExchange::Ends {
      return {operand.piece(world_.rank()) + chunk.begin, operand.piece(peer) + chunk.begin};
    };
    if (has_two_levels(operand)) return all_gather_in_two_levels(operand, route);
    const auto copy_from_group = [&](Range chunk) {
      for (const int peer : memory_peers(operand)) {
        std::memcpy(operand.piece(peer) + chunk.begin, operand.piece_at(peer, peer) + chunk.begin,
                    chunk.size());
      }
    };
    exchange(operand, "an all-gather", route, copy_from_group);
  }

  void all_to_all_pieces(const Operand& operand, std::byte* received) {
    const auto from = [&](int peer) { return received + peer * operand.piece_bytes; };
    const auto route = [&](int peer, Range chunk) -> MessageExchange::Ends {
      return {operand.piece(peer) + chunk.begin, from(peer) + chunk.begin};
    };
    const auto copy_from_group = [&](Range chunk) {
      for (const int peer : memory_peers(operand)) {
        std::memcpy(from(peer) + chunk.begin, operand.piece_at(peer, world_.rank()) + chunk.begin,
                    chunk.size());
      }
    };
    exchange(operand, "an all-to-all", route, copy_from_group);
  }

  void broadcast_piece(const Operand& operand, int root) {
    const auto route = [&](int peer, Range chunk) -> MessageExchange::Ends {
      std::byte* data = operand.data + chunk.begin;
      return {world_.rank() == root ? data : nullptr, peer == root ? data : nullptr};
    };
    const bool root_is_near = std::ranges::count(memory_peers(operand), root) > 0;
    const auto copy_from_root = [&](Range chunk) {
      if (!root_is_near) return;
      std::memcpy(operand.data + chunk.begin, operand.piece_at(root, 0) + chunk.begin,
                  chunk.size());
    };
    exchange(operand, "a broadcast", route, copy_from_root);
  }

  const HostGroup& world_;
  Notify notify_;
  std::vector<int> group_;
  std::vector<int> all_peers_;
  std::vector<int> near_peers_;
  std::vector<int> far_peers_;
  /// By place in a group, the ranks that have it. Empty unless there are several equal groups.
  std::vector<std::vector<int>> counterparts_;
  Index own_place_ = 0;
  std::vector<int> far_counterparts_;
  std::vector<std::weak_ptr<SharedWindow>> windows_;
  bool fell_back_ = false;

  // Used by the stream's thread.
  std::optional<SharedBarrier> barrier_;
  MessageExchange messages_;
  std::vector<const void*> terms_;
};

}  // namespace

std::unique_ptr<Communicator> make_host_communicator(const HostGroup& world,
                                                     HostTransport transport, Notify notify) {
  return std::make_unique<HostCommunicator>(world, transport, std::move(notify));
}

}  // namespace lockstep
