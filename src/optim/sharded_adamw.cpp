#include "optim/sharded_adamw.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/error.hpp"

namespace lockstep {
namespace {

StepOptions validated(StepOptions options) {
  validate(options);
  return options;
}

std::vector<std::uint8_t> decay_flags(const ParamLayout& layout) {
  std::vector<std::uint8_t> flags;
  for (const ParamSpec& tensor : layout.tensors()) flags.push_back(tensor.decay ? 1 : 0);
  return flags;
}

}  // namespace

ShardedAdamW::ShardedAdamW(const StepContext& context, std::vector<ParamSpec> tensors,
                           const StepOptions& options)
    : context_(context),
      options_(validated(options)),
      layout_(std::move(tensors), context.world.size(), options.bucket_elements),
      side_stream_(context.world.size() > 1 ? context.device.create_stream() : nullptr),
      traffic_(side_stream_ ? *side_stream_ : context.stream),
      blocks_(context.device, context.stream, layout_.blocks()),
      decays_(context.device, context.stream, decay_flags(layout_)),
      coefficients_(context.device, context.stream,
                    std::vector<UpdateCoefficients>(layout_.tensor_count())),
      result_(context.device, context.stream, {StepResult{}}),
      results_(context.device),
      ledger_(context, layout_, options.micro_batches),
      reducer_(context, traffic_, layout_, blocks_.data(), ledger_, options),
      weights_(context, traffic_, layout_, options),
      state_(context, layout_, weights_.weights(), options),
      check_(context, {layout_, options_, reducer_, ledger_, weights_, state_}) {}

StepReport ShardedAdamW::step() {
  require_room_to_count();
  const bool checked = check_.is_due();
  if (checked) check_.take_snapshot();

  reduce_and_decide();
  const StepReport report = queue_report();
  update_and_gather();
  if (checked || !options_.defer_gather) weights_.acquire_all();

  if (checked) check_.verify(report.get());
  check_.count_step();
  return report;
}

void ShardedAdamW::capture_step() {
  require(!options_.defer_gather, "a captured step cannot defer its gather");
  reduce_and_decide();
  update_and_gather();
  weights_.acquire_all();
}

StepReport ShardedAdamW::count_replay() {
  require_room_to_count();
  check_.count_unchecked_step();
  return queue_report();
}

StepReport ShardedAdamW::queue_report() {
  return {results_, results_.push(result_.data(), context_.stream)};
}

void ShardedAdamW::reduce_and_decide() {
  const Phase phase(context_.device, "reduce and decide");
  reducer_.complete();
  last_micro_batch_begun_ = false;
  context_.ops.decide({.options = options_.adamw,
                       .nominal_tokens = options_.nominal_tokens,
                       .ranks = layout_.ranks(),
                       .block_count = layout_.used_blocks(),
                       .blocks = blocks_.data(),
                       .stats = ledger_.block_stats(),
                       .tally_count = options_.micro_batches,
                       .tallies = ledger_.tallies(),
                       .tensor_count = layout_.tensor_count(),
                       .decays = decays_.data(),
                       .ranks_without_gradient = ledger_.ranks_without_gradient(),
                       .update_counts = state_.update_counts().data(),
                       .coefficients = coefficients_.data(),
                       .counters = state_.counters().data(),
                       .result = result_.data()},
                      context_.stream);
  ledger_.clear();
}

void ShardedAdamW::update_and_gather() {
  const Phase phase(context_.device, "update and gather");
  // A skipped step queues the same work, so that the host never branches on what the device found.
  for (Index bucket = 0; bucket < layout_.bucket_count(); ++bucket) {
    update(bucket);
    weights_.gather(bucket);
  }
}

void ShardedAdamW::update(Index bucket) {
  const Range held = state_.held(bucket);
  context_.ops.update({.blocks = blocks_.data() + held.begin / kBlockSize,
                       .block_count = held.size() / kBlockSize,
                       .coefficients = coefficients_.data(),
                       .gradients = reducer_.gradients().elements(held),
                       .m = state_.view(Quantity::m, held).as<float>(),
                       .v = state_.view(Quantity::v, held).as<float>(),
                       .master = state_.view(Quantity::master, held).as<float>(),
                       .weights = weights_.weights().elements(held)},
                      context_.stream);
}

void ShardedAdamW::begin_micro_batch(MicroBatch position) {
  require(!last_micro_batch_begun_, "a micro-batch follows the last one; step() must come first");
  last_micro_batch_begun_ = position == MicroBatch::last;
  // The check needs each rank's gradients as they were before any reduction.
  reducer_.begin_pass(last_micro_batch_begun_ && options_.overlap && !check_.is_due());
}

LossTally* ShardedAdamW::tally(Index micro_batch) const {
  require(micro_batch >= 0 && micro_batch < options_.micro_batches,
          "there is no micro-batch {} in a step of {}", micro_batch, options_.micro_batches);
  return ledger_.tallies() + micro_batch;
}

void ShardedAdamW::require_room_to_count() {
  constexpr std::uint64_t kMost = std::numeric_limits<std::uint64_t>::max();
  if (most_updates_ == kMost) {
    // Skipped steps may have left the true counts below the bound.
    load_counters(state_.counters().download(context_.stream).front(),
                  state_.update_counts().download(context_.stream));
  }
  if (most_updates_ == kMost) {
    throw Error("the count of updates would overflow 64 bits", Reach::all_ranks);
  }
  ++most_updates_;
}

void ShardedAdamW::load_counters(const StepCounters& counters,
                                 const std::vector<std::uint64_t>& update_counts) {
  require(std::ssize(update_counts) == layout_.tensor_count(), "{} update counts for {} tensors",
          update_counts.size(), layout_.tensor_count());
  state_.counters().upload(context_.stream, {counters});
  state_.update_counts().upload(context_.stream, update_counts);
  most_updates_ = counters.updates;
  for (const std::uint64_t count : update_counts) most_updates_ = std::max(most_updates_, count);
}

void ShardedAdamW::load_weights(const std::function<std::vector<float>(ParamId)>& values_of) {
  weights_.acquire_all();
  context_.world.together([&] {
    const auto is_held = [&](const Piece& piece) {
      return state_.holds(context_.world.rank(), piece);
    };
    for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
      if (std::ranges::any_of(layout_.pieces_of(id, layout_.size()), is_held)) {
        state_.write(Quantity::master, id, values_of(id));
      }
    }
  });
  for (Index bucket = 0; bucket < layout_.bucket_count(); ++bucket) {
    const Range held = state_.held(bucket);
    if (options_.weight_dtype != DType::fp32) {
      context_.ops.convert(state_.view(Quantity::master, held), weights_.weights().elements(held),
                           context_.stream);
    }
    weights_.gather(bucket);
  }
  weights_.acquire_all();
}

Index ShardedAdamW::state_bytes(const ParamLayout& layout, const StepOptions& options) {
  const Index held = AdamState::held_count(layout, options);
  const Index arrays = options.weight_dtype == DType::fp32 ? 2 : 3;
  return layout.size() * (size_of(options.weight_dtype) + size_of(options.gradient_dtype)) +
         bytes_of<float>(arrays * held);
}

Index ShardedAdamW::state_bytes() const {
  return weights_.weights().bytes() + reducer_.gradients().bytes() + state_.bytes();
}

}  // namespace lockstep
