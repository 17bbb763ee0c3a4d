#include "train/data/mixture.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/error.hpp"

namespace lockstep {

Mixture::Mixture(std::vector<Sequences> sources, std::vector<double> weights)
    : sources_(std::move(sources)), shares_(std::move(weights)) {
  const double total = std::accumulate(shares_.begin(), shares_.end(), 0.0);
  for (double& share : shares_) share /= total;
  start_at(0, {});
}

void Mixture::start_at(Index position, const std::vector<SourcePlace>& places) {
  start_ = {position, places};
  start_.places.resize(sources_.size());
  cursor_ = start_;
  recent_.clear();
}

std::size_t Mixture::next_source() const {
  Index slots = 1;
  for (const auto& [position, origin] : cursor_.places) slots += position - origin;
  std::size_t soonest = 0;
  double deadline = std::numeric_limits<double>::infinity();
  for (std::size_t source = 0; source < shares_.size(); ++source) {
    const auto taken =
        static_cast<double>(cursor_.places[source].position - cursor_.places[source].origin);
    if (taken >= shares_[source] * static_cast<double>(slots)) continue;
    if (const double due = (taken + 1) / shares_[source]; due < deadline) {
      soonest = source;
      deadline = due;
    }
  }
  return soonest;
}

void Mixture::move_to(Index position) const {
  constexpr Index kSpacing = 4096;
  constexpr std::size_t kMostKept = 1024;
  require<Error>(position >= start_.position, "sequence {} is from before this job", position);
  const auto later = std::ranges::upper_bound(recent_, position, {}, &State::position);
  const State& nearest = later == recent_.begin() ? start_ : *std::prev(later);
  if (cursor_.position > position || cursor_.position < nearest.position) cursor_ = nearest;
  while (cursor_.position < position) {
    ++cursor_.places[next_source()].position;
    ++cursor_.position;
    if (cursor_.position % kSpacing != 0 ||
        (!recent_.empty() && recent_.back().position >= cursor_.position))
      continue;
    recent_.push_back(cursor_);
    if (recent_.size() > kMostKept) recent_.pop_front();
  }
}

std::vector<SourcePlace> Mixture::places_at(Index position) const {
  if (sources_.size() == 1) return {{position}};
  move_to(position);
  return cursor_.places;
}

std::pair<const Sequences*, Index> Mixture::locate(Index position) const {
  if (sources_.size() == 1) return {sources_.data(), position};
  move_to(position);
  const std::size_t source = next_source();
  return {&sources_[source], cursor_.places[source].position};
}

Index Mixture::count() const {
  Index sequences = 0;
  for (std::size_t source = 0; source < sources_.size(); ++source) {
    if (shares_[source] > 0) sequences += sources_[source].count();
  }
  return sequences;
}

void Mixture::read(Index position, const SequenceBuffers& to) const {
  const auto [source, own] = locate(position);
  source->read(own, to);
}

void Mixture::prefetch(Range positions) const {
  for (Index position = positions.begin; position < positions.end; ++position) {
    const auto [source, own] = locate(position);
    source->prefetch({own, own + 1});
  }
}

}  // namespace lockstep
