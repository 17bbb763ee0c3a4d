#include "optim/store/storage.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {
namespace {

/// Room, in fp32, for the largest bucket whose format is `wanted`.
template <class Wanted>
Index bucket_bytes(const ParamLayout& layout, const Wanted& wanted) {
  Index most = 0;
  for (const auto& [format, elements, buckets] : layout.segments()) {
    // Unless they are units, none is larger than the first.
    const Index end = layout.units().empty() ? buckets.begin + 1 : buckets.end;
    for (Index bucket = buckets.begin; wanted(format) && bucket < end; ++bucket)
      most = std::max(most, layout.bucket(bucket).size());
  }
  return bytes_of<float>(most);
}

bool is_ordered(const Format& format, const Options& options) {
  return options.reduction == Reduction::ordered && !format.frozen();
}

Index outgoing_bytes(const ParamLayout& layout, const Options& options) {
  return bucket_bytes(layout, [&](const Format& format) {
    return (layout.all_ranks() > 1 || has_rounds(options)) &&
           (format.weights != Owner::optimizer || format.gradients != Owner::optimizer);
  });
}

Index terms_bytes(const ParamLayout& layout, const Options& options) {
  return bucket_bytes(layout, [&](const Format& format) { return is_ordered(format, options); });
}

SegmentStores make_stores(const StoreContext& context, const Segment& segment,
                          const Options& options) {
  const Format& format = segment.format;
  SegmentStores stores;
  stores.weights = make_weight_store(context, segment, options.share_weights);
  stores.sharded_weights = dynamic_cast<ShardedWeights*>(stores.weights.get());
  if (format.frozen()) return stores;
  stores.gradients = make_grad_store(context, segment);
  stores.reduction = make_bucket_reduction(context, segment, *stores.gradients, options);
  const auto make_state = [&](DType dtype) {
    return std::make_unique<FlatArray>(
        context.layout, segment, dtype,
        context.allocate(context.held_size(segment) * size_of(dtype)));
  };
  if (format.master && stores.sharded_weights == nullptr) stores.master = make_state(DType::fp32);
  require<Error>(format.rule->slots().size() <= kMostStateSlots, "{} has too many slots of state",
                 format.rule->name());
  for (const StateSlot& slot : format.rule->slots()) stores.slots.push_back(make_state(slot.dtype));
  return stores;
}

}  // namespace

Storage::Storage(const StepContext& context, const ParamLayout& layout, const Options& options)
    : context_(context, layout, zero_stage(options)) {
  for (const Segment& segment : layout.segments()) {
    segments_.push_back(make_stores(context_, segment, options));
    shares_weights_ |= segments_.back().weights->is_shared();
  }
  context_.staging = context_.allocate_for_collectives(outgoing_bytes(layout, options));
  context_.terms = context_.allocate(terms_bytes(layout, options));
  context.stream.synchronize();
}

Index Storage::bytes(const ParamLayout& layout, const Options& options) {
  const int stage = zero_stage(options);
  Index total = 0;
  for (const auto& [format, elements, buckets] : layout.segments()) {
    const Index held = elements.size() / (stage > 0 ? layout.ranks() : 1);
    const bool is_sharded = has_sharded_weights(format, stage);
    if (is_sharded || format.master) total += held * size_of(master_dtype(format));
    if (!is_sharded && format.weights == Owner::optimizer)
      total += elements.size() * size_of(format.weight_dtype);
    if (format.frozen()) continue;
    if (stage < 2 && format.gradients == Owner::optimizer)
      total += elements.size() * size_of(format.gradient_dtype);
    if (keeps_sums_apart(format, options, layout.all_ranks())) total += bytes_of<float>(held);
    for (const StateSlot& slot : format.rule->slots()) total += held * size_of(slot.dtype);
  }
  return total;
}

Index Storage::staging_bytes(const ParamLayout& layout, const Options& options) {
  const int stage = zero_stage(options);
  Index total = outgoing_bytes(layout, options) + terms_bytes(layout, options);
  for (const UpdateRule* rule : layout.rules()) total += rule->staging_bytes(layout, options);
  if (stage < 2) return total;
  for (const Segment& segment : layout.segments()) {
    for (const auto& [slot, size] : PooledArray::slot_sizes(layout, segment)) {
      if (has_sharded_weights(segment.format, stage))
        total += size * size_of(segment.format.weight_dtype);
      if (has_pooled_gradients(segment.format, stage))
        total += size * size_of(segment.format.gradient_dtype);
    }
  }
  return total;
}

Index Storage::bytes() const {
  Index total = 0;
  for (const auto& [weights, sharded_weights, gradients, reduction, master, slots] : segments_) {
    total += weights->array().bytes() + (master ? master->bytes() : 0);
    if (!gradients) continue;
    total += gradients->array().bytes();
    if (&reduction->sums() != &gradients->array()) total += reduction->sums().bytes();
    for (const auto& slot : slots) total += slot->bytes();
  }
  return total;
}

const SegmentStores& Storage::of_tensor(ParamId id) const {
  const Range elements = context_.layout.elements_of(id);
  return elements.empty() ? none_ : at(elements.begin);
}

TensorView Storage::weights(ParamId id, Range elements) const {
  if (const ShardedWeights* store = of_tensor(id).sharded_weights)
    return store->pool().view(id, elements);
  if (const auto& store = of_tensor(id).weights) return store->array().view(id, elements);
  return {.dtype = context_.layout.tensors()[id].format.weight_dtype};
}

TensorView Storage::gradients(ParamId id, Range elements) const {
  if (const auto& store = of_tensor(id).gradients) return store->array().view(id, elements);
  return {.dtype = context_.layout.tensors()[id].format.gradient_dtype};
}

TensorView Storage::sums(ParamId id, Range elements) const {
  const auto& reduction = of_tensor(id).reduction;
  return reduction ? reduction->sums().view(id, elements) : TensorView{};
}

UpdateArrays Storage::update_arrays(Range elements) const {
  const SegmentStores& stores = at(elements.begin);
  UpdateArrays arrays{context_.blocks(elements),
                      stores.reduction->sums().blocks(elements),
                      stores.weights->array().blocks(elements),
                      stores.master ? stores.master->blocks(elements) : BlockArray{},
                      {}};
  std::ranges::transform(stores.slots, arrays.slots.begin(),
                         [&](const auto& slot) { return slot->blocks(elements); });
  return arrays;
}

}  // namespace lockstep
