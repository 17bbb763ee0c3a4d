#include "optim/collective_schedule.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "core/error.hpp"

namespace lockstep {

CollectiveSchedule::CollectiveSchedule(const Storage& storage, Stream& comm_stream,
                                       GradientReducer& reducer)
    : storage_(storage),
      context_(storage.context()),
      layout_(context_.layout),
      comm_stream_(comm_stream),
      reducer_(reducer),
      computed_(context_.device.create_event()),
      places_(layout_.bucket_count()),
      leases_(layout_.bucket_count()) {
  plan_units();
  // Gradients outside the pools may be written at any time, so nothing must wait behind them.
  std::vector<Index> buckets = layout_.trained_buckets();
  std::ranges::reverse(buckets);
  for (const Index bucket : buckets) {
    if (!has_pooled_gradients(layout_.format_at(layout_.bucket(bucket).begin), context_.stage))
      entries_.push_back({Entry::Kind::reduce, bucket});
  }
}

void CollectiveSchedule::add_gathers(const Unit& unit, Index visit, Index Places::* place) {
  for (const Index bucket : unit.buckets) {
    if (weights_of(bucket) == nullptr) continue;
    places_[bucket].*place = std::ssize(entries_);
    entries_.push_back({Entry::Kind::all_gather, bucket, std::max<Index>(visit, 0)});
  }
}

void CollectiveSchedule::plan_units() {
  const std::vector<Unit>& units = layout_.units();
  const Index depth = layout_.pooled_units();
  std::vector<const Unit*> by_turn;
  for (const Unit& unit : units) {
    add_gathers(unit, unit.is_pinned ? 0 : unit.turn - depth + 1, &Places::forward_gather);
    if (!unit.is_pinned) by_turn.push_back(&unit);
  }
  forward_entries_ = std::ssize(entries_);
  turns_ = std::ssize(by_turn);

  std::map<std::pair<Index, Index>, Index> last_in_slot;
  for (const Unit& unit : std::views::reverse(units)) {
    for (const Index bucket : unit.buckets) {
      const Index segment = layout_.segment_at(layout_.bucket(bucket).begin);
      if (!has_pooled_gradients(layout_.segments()[segment].format, context_.stage)) continue;
      Index& last = last_in_slot.try_emplace({segment, unit.slot}, -1).first->second;
      places_[bucket].slot_freed = std::exchange(last, std::ssize(entries_));
      entries_.push_back({Entry::Kind::reduce, bucket});
    }
    if (!unit.is_pinned && unit.turn >= depth)
      add_gathers(*by_turn[unit.turn - depth], backward_visit(unit.turn - 1),
                  &Places::backward_gather);
  }
}

bool CollectiveSchedule::is_ready(const Entry& entry) const {
  if (entry.kind == Entry::Kind::reduce) return reducer_.is_complete(entry.bucket);
  const Index occupant = weights_of(entry.bucket)->occupant_for(entry.bucket);
  return visit_ >= entry.visit && (occupant < 0 || leases_[occupant] == 0);
}

void CollectiveSchedule::all_gather(Index bucket) {
  ShardedWeights& weights = *weights_of(bucket);
  const Index occupant = weights.occupant_for(bucket);
  if (occupant == bucket) return;
  if (occupant >= 0 && leases_[occupant] > 0) {
    reject<UsageError>(
        "the unit of {} must be released before the model goes so many units further; or raise "
        "`pooled_units`",
        layout_.tensors()[layout_.tensors_in(layout_.bucket(occupant)).front()].name);
  }
  const Phase phase(context_.device, Work::gather);
  // Otherwise it would overwrite the unit before while kernels still read it, or send shards that
  // the update has yet to write.
  context_.stream.record(*computed_);
  comm_stream_.wait(*computed_);
  weights.all_gather(bucket, comm_stream_);
}

void CollectiveSchedule::launch(const Entry& entry) {
  entry.kind == Entry::Kind::reduce ? reducer_.launch(entry.bucket) : all_gather(entry.bucket);
  ++next_;
}

void CollectiveSchedule::launch_ready() {
  while (next_ < std::ssize(entries_) && is_ready(entries_[next_])) launch(entries_[next_]);
}

void CollectiveSchedule::launch_through(Index place) {
  while (next_ <= place) {
    if (entries_[next_].kind == Entry::Kind::reduce) reducer_.require_idle(entries_[next_].bucket);
    launch(entries_[next_]);
  }
}

void CollectiveSchedule::rewind() {
  next_ = 0;
  visit_ = -1;
}

void CollectiveSchedule::finish_round() {
  while (next_ < std::ssize(entries_)) launch(entries_[next_]);
  rewind();
}

void CollectiveSchedule::finish_inference() {
  if (forward_entries_ == 0) return;
  require<UsageError>(next_ <= forward_entries_,
                      "backward has begun, so the micro-batch must be ended first");
  launch_through(forward_entries_ - 1);
  rewind();
}

Index CollectiveSchedule::visit(Index bucket, ParamId id) {
  const Unit& unit = layout_.unit_of(bucket);
  const Places& places = places_[bucket];
  if (unit.is_pinned || unit.turn >= visit_) {
    visit_ = std::max(visit_, unit.is_pinned ? 0 : unit.turn);
    return places.forward_gather;
  }
  const bool is_in_pool = weights_of(bucket)->occupant_for(bucket) == bucket;
  const bool goes_backward = backward_visit(unit.turn) >= visit_;
  // A look back before forward has ended, or at a unit that backward has left, changes nothing.
  if (is_in_pool && (visit_ < turns_ - 1 || !goes_backward)) return -1;
  require<UsageError>(goes_backward,
                      "{} is acquired out of turn: under `zero` 3, units go first to last and then "
                      "back, and end_micro_batch() or end_inference() starts again",
                      layout_.tensors()[id].name);
  visit_ = backward_visit(unit.turn);
  return std::max(places.forward_gather, places.backward_gather);
}

void CollectiveSchedule::acquire_weight(ParamId id) {
  ShardedWeights* weights = storage_.of_tensor(id).sharded_weights;
  if (weights == nullptr) return;
  const Index bucket = layout_.buckets_of(id).begin;
  launch_through(visit(bucket, id));
  require<UsageError>(weights->occupant_for(bucket) == bucket,
                      "the unit of {} has left the pool, since backward has gone past it",
                      layout_.tensors()[id].name);
  const Phase phase(context_.device, Work::gather);
  weights->await(bucket);
  ++leases_[bucket];
}

void CollectiveSchedule::release_weight(ParamId id) {
  if (storage_.of_tensor(id).sharded_weights == nullptr) return;
  Index& leases = leases_[layout_.buckets_of(id).begin];
  require<UsageError>(leases > 0, "{} is released, and was not acquired",
                      layout_.tensors()[id].name);
  --leases;
}

void CollectiveSchedule::acquire_gradient(ParamId id) {
  if (!has_pooled_gradients(layout_.tensors()[id].format, context_.stage)) return;
  reducer_.require_term();
  if (const auto& store = storage_.of_tensor(id).gradients) {
    const Index bucket = layout_.buckets_of(id).begin;
    launch_through(places_[bucket].slot_freed);
    store->claim(bucket);
  }
  reducer_.note_written(id);
}

void CollectiveSchedule::fetch(Index bucket) {
  if (weights_of(bucket) == nullptr) return;
  all_gather(bucket);
  weights_of(bucket)->await(bucket);
}

void CollectiveSchedule::require_no_lease() const {
  const auto leased = std::ranges::find_if(leases_, [](Index count) { return count > 0; });
  if (leased == leases_.end()) return;
  reject<UsageError>(
      "the unit of {} has been acquired, and must be released first",
      layout_.tensors()[layout_.tensors_in(layout_.bucket(leased - leases_.begin())).front()].name);
}

void CollectiveSchedule::empty_pools() {
  if (forward_entries_ == 0) return;
  // Otherwise a prefetch could still be reading the shards that are about to change.
  comm_stream_.record(*computed_);
  context_.stream.wait(*computed_);
  for (const SegmentStores& stores : storage_.segments()) {
    if (stores.sharded_weights != nullptr) stores.sharded_weights->empty_pool();
  }
}

}  // namespace lockstep
