#include "comm/host_group.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <new>

#include "core/error.hpp"

namespace lockstep {

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t kMostNamed = 8;
  const auto named = std::span(ranks).first(std::min(ranks.size(), kMostNamed));
  const std::size_t more = ranks.size() - named.size();
  return fmt::format("rank{} {}{}", ranks.size() > 1 ? "s" : "", fmt::join(named, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

HostGroup::Members HostGroup::members_of_color(int color) const {
  const std::vector<int> colors = all_gather(color);
  Members members;
  for (int peer = 0; peer < size(); ++peer) {
    if (colors[peer] != color) continue;
    const auto number = static_cast<int>(members.job_ranks.size());
    if (peer == rank()) members.rank = number;
    if (std::ranges::binary_search(host_ranks(), peer)) members.host_ranks.push_back(number);
    members.job_ranks.push_back(job_ranks()[peer]);
  }
  return members;
}

void HostGroup::batch_send_recv(std::span<const Message> outgoing,
                                std::span<const Message> incoming, const char* operation) const {
  const auto batch = make_batch(std::ssize(outgoing) + std::ssize(incoming));
  for (const auto& [peer, data, bytes] : incoming)
    batch->start_receive(peer, data, bytes, operation);
  for (const auto& [peer, data, bytes] : outgoing) batch->start_send(peer, data, bytes, operation);
  batch->finish(operation);
}

std::string HostGroup::broadcast(std::string text) const {
  Index length = std::ssize(text);
  broadcast_bytes(&length, sizeof length);
  text.resize(length);
  broadcast_bytes(text.data(), length);
  return text;
}

std::vector<std::string> HostGroup::all_gather(const std::string& text) const {
  const std::vector<std::size_t> lengths = all_gather(text.size());
  const std::size_t longest = std::ranges::max(lengths);
  std::string padded = text;
  padded.resize(longest);
  std::string joined(longest * size(), '\0');
  all_gather_bytes(padded.data(), joined.data(), std::ssize(padded));

  std::vector<std::string> texts(size());
  for (int rank = 0; rank < size(); ++rank)
    texts[rank] = joined.substr(rank * longest, lengths[rank]);
  return texts;
}

void HostGroup::sum(std::span<double> values) const {
  // Up a binomial tree, so that no rank receives more than log2(W) arrays.
  const auto bytes = static_cast<Index>(values.size_bytes());
  std::vector<double> theirs;
  int distance = 1;
  for (; distance < size() && rank() % (2 * distance) == 0; distance *= 2) {
    if (rank() + distance >= size()) continue;
    theirs.resize(values.size());
    receive(rank() + distance, theirs.data(), bytes);
    std::ranges::transform(values, theirs, values.begin(), std::plus{});
  }
  if (!is_root()) send(rank() - distance, values.data(), bytes);
  broadcast_bytes(values.data(), bytes);
}

void HostGroup::require_agreement(const std::vector<std::string>& facts) const {
  std::string own;
  for (const std::string& fact : facts) own += fact + '\0';
  const std::string roots = broadcast(own);
  run_and_sync_errors([&] {
    if (own == roots) return;
    const std::string_view same(own.begin(), std::ranges::mismatch(own, roots).in1);
    const std::size_t start = same.rfind('\0') + 1;
    const auto fact_in = [start](const std::string& text) {
      return start < text.size() ? &text[start] : "nothing more";
    };
    reject<MismatchError>("the ranks disagree: rank {} has {}, and another has {}",
                          job_ranks().front(), fact_in(roots), fact_in(own));
  });
}

void HostGroup::share_failure_of(const std::function<void()>& work) const {
  constexpr int kDone = -1;
  int outcome = kDone;
  std::string message;
  try {
    work();
  } catch (const std::exception& error) {
    outcome = kind_of(error);
    message =
        dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
  }

  const std::vector<int> outcomes = all_gather(outcome);
  const auto first = std::ranges::find_if(outcomes, [](int kind) { return kind != kDone; });
  if (first == outcomes.end()) return;
  const Index rank = first - outcomes.begin();
  message = all_gather(message)[rank];
  if (job_ranks()[rank] != 0) message += fmt::format(" (on rank {})", job_ranks()[rank]);
  throw_kind(*first, message, Reach::all_ranks);
}

}  // namespace lockstep
