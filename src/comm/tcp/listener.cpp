#include "comm/tcp/listener.hpp"

#include <poll.h>

#include <list>
#include <random>
#include <vector>

#include "core/error.hpp"

namespace lockstep::tcp {
namespace {

std::uint64_t make_secret() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

}  // namespace

Listener::Listener(const std::string& host, const Job& job)
    : job_(job),
      socket_(listen_on(host)),
      secret_(make_secret()),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

FileDescriptor Listener::take(Channel channel, int caller) {
  const std::scoped_lock lock(mutex_);
  if (auto found = accepted_.extract({channel, caller})) return std::move(found.mapped());
  require<Error>(failure_.empty(), "this rank {}", failure_);
  return FileDescriptor();
}

void Listener::serve(const std::stop_token& stop) noexcept {
  try {
    const std::stop_callback wake(stop, [this] { shutdown(socket_.get(), SHUT_RDWR); });
    std::list<Caller> callers;
    std::vector<pollfd> watched;
    while (!stop.stop_requested()) {
      for (FileDescriptor next; (next = accept_from(socket_)).is_open();)
        callers.push_back({std::move(next)});
      callers.remove_if([this](Caller& caller) { return deal_with(caller); });
      watched.assign({{socket_.get(), POLLIN, 0}});
      for (const Caller& caller : callers) watched.push_back({caller.socket.get(), POLLIN, 0});
      poll(watched.data(), watched.size(), -1);  // Any outcome means another look.
    }
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    failure_ = error.what();
  }
}

bool Listener::deal_with(Caller& caller) {
  Greeting& greeting = caller.greeting;
  try {
    if (!move_value(caller.socket, Direction::in, greeting, caller.received)) return false;
    if (greeting.secret != secret_) return true;
    if (greeting.channel == kRollCallChannel) {
      RankStatus status = job_.own_status();
      Index sent = 0;
      move_value(caller.socket, Direction::out, status, sent);
      return true;
    }
  } catch (const Error&) {
    return true;  // It has hung up, as a port scanner does.
  }
  const std::scoped_lock lock(mutex_);
  accepted_.emplace(std::pair(greeting.channel, greeting.caller), std::move(caller.socket));
  return true;
}

}  // namespace lockstep::tcp
