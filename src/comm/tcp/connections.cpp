#include "comm/tcp/connections.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>
#include <utility>

#include "core/error.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::tcp {
namespace {

/// The most that a broadcast's tree has in flight, on each of two threads.
constexpr Index kMessagesOfACollective = 64;

/// One rank's part in a roll call.
class Question {
 public:
  Question(const Peer& peer, int caller)
      : peer_(peer), greeting_{peer.secret, kRollCallChannel, caller} {}

  /// True once there is an answer, or can be none.
  bool poll() {
    try {
      if (!socket_.is_open()) socket_ = start_connecting(resolve(peer_.host, peer_.port));
      return move_value(socket_, Direction::out, greeting_, sent_) &&
             move_value(socket_, Direction::in, answer_, received_);
    } catch (const Error&) {
      return true;
    }
  }

  RankStatus answer() const { return answer_; }

 private:
  const Peer& peer_;
  Greeting greeting_;
  FileDescriptor socket_;
  Index sent_ = 0;
  Index received_ = 0;
  RankStatus answer_ = RankStatus::silent;
};

}  // namespace

Connections::Connections(Listener& listener, int rank, std::vector<Peer> peers)
    : listener_(listener), rank_(rank), peers_(std::move(peers)) {
  reserve(kMessagesOfACollective);
}

void Connections::reserve(Index messages) {
  const std::scoped_lock lock(mutex_);
  for (reserved_ += messages; most_reserved_ < reserved_; ++most_reserved_) spare_.emplace_back();
  busy_.reserve(most_reserved_);
}

void Connections::start(const Route& route, const Message& message, Completion& completion) {
  const std::scoped_lock lock(mutex_);
  Link& link = links_.try_emplace(route, route).first->second;
  if (link.queue.empty()) busy_.push_back(&link);
  if (spare_.empty()) spare_.emplace_back();
  spare_.front() = {message, &completion, {message.bytes, message.wants_receipt ? 1 : 0}};
  link.queue.splice(link.queue.end(), spare_, spare_.begin());
  ++completion.pending;
  advance(link);
  if (link.queue.empty()) std::erase(busy_, &link);
}

bool Connections::test(const Completion& completion) {
  const std::scoped_lock lock(mutex_);
  for (Link* link : busy_) advance(*link);
  std::erase_if(busy_, [](const Link* link) { return link->queue.empty(); });
  return completion.pending == 0 || completion.lost;
}

void Connections::cancel(const Completion& completion) {
  const std::scoped_lock lock(mutex_);
  for (Link* link : busy_) {
    if (std::ranges::count(link->queue, &completion, &Transfer::completion) > 0)
      fail(*link, "an earlier message was given up");
  }
  std::erase_if(busy_, [](const Link* link) { return link->queue.empty(); });
}

void Connections::close(Channel channel) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(busy_, [=](const Link* link) { return link->route.channel == channel; });
  links_.erase(links_.lower_bound({channel, 0, Direction::in}),
               links_.lower_bound({channel + 1, 0, Direction::in}));
}

bool Connections::connect(Link& link) {
  const auto [channel, number, direction] = link.route;
  if (direction == Direction::in) {
    if (!link.socket.is_open()) link.socket = listener_.take(channel, number);
    return link.socket.is_open();
  }
  const Peer& peer = peers_[number];
  if (!link.socket.is_open()) link.socket = start_connecting(resolve(peer.host, peer.port));
  Greeting greeting{peer.secret, channel, rank_};
  return move_value(link.socket, direction, greeting, link.greeted);
}

bool Connections::advance(const Link& link, Transfer& transfer) {
  const Direction direction = link.route.direction;
  const auto& [data, bytes, wants_receipt] = transfer.message;
  const std::array<iovec, 2> parts{
      {{&transfer.header, sizeof(Header)}, {data, static_cast<std::size_t>(bytes)}}};
  const bool is_whole = move_bytes(link.socket, direction, parts, transfer.moved);
  require<Error>(transfer.moved < Index{sizeof(Header)} || transfer.header.bytes == bytes,
                 "it has sent {} bytes where {} were due, and so is in another call",
                 transfer.header.bytes, bytes);
  if (!is_whole || transfer.header.wants_receipt == 0) return is_whole;
  char receipt = 0;
  Index moved = 0;
  return move_value(link.socket, direction == Direction::in ? Direction::out : Direction::in,
                    receipt, moved);
}

void Connections::advance(Link& link) {
  if (!link.failure.empty()) return fail(link, link.failure);
  try {
    while (!link.queue.empty() && connect(link) && advance(link, link.queue.front())) {
      --link.queue.front().completion->pending;
      spare_.splice(spare_.begin(), link.queue, link.queue.begin());
    }
  } catch (const Error& error) {
    fail(link, error.what());
  }
}

void Connections::fail(Link& link, std::string cause) {
  link.failure = std::move(cause);
  for (const Transfer& transfer : link.queue)
    *transfer.completion = {transfer.completion->pending - 1, link.route.peer, link.failure};
  spare_.splice(spare_.begin(), link.queue);
}

std::vector<RankStatus> Connections::call_roll(double seconds) const {
  std::vector<RankStatus> statuses(peers_.size(), RankStatus::silent);
  statuses[rank_] = RankStatus::waiting;
  std::map<int, Question> open;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank != rank_) open.try_emplace(rank, peers_[rank], rank_);
  }
  for (const Stopwatch waited; !open.empty() && waited.seconds() < seconds;) {
    for (auto next = open.begin(); next != open.end();) {
      const bool is_over = next->second.poll();
      statuses[next->first] = next->second.answer();
      next = is_over ? open.erase(next) : std::next(next);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return statuses;
}

}  // namespace lockstep::tcp
