#include "optim/store/bucket_reduction.hpp"

#include "optim/option_checks.hpp"

namespace lockstep {
namespace {

/// To be called at once, while the sums are still in the cache.
void measure_shard(const StoreContext& context, Index bucket, const BlockArray& sums,
                   BlockStats* stats, Stream& stream) {
  const Range shard = context.own_shard(bucket);
  context.ops.analyse({context.blocks(shard), sums, stats}, stream);
}

/// `packed` is all of the bucket.
void sum_and_measure(const StoreContext& context, Reduction reduction, Index bucket,
                     TensorView packed, BlockStats* stats, Stream& stream) {
  const AnalyseArgs own{context.blocks(context.own_shard(bucket)),
                        block_array(packed, context.layout.bucket(bucket).begin), stats};
  const bool is_for_all = context.stage == 0 || reduction == Reduction::allreduce;
  Communicator& ranks = context.communicator;
  if (ranks.try_reduce_scatter_and_analyse(packed, own, stream)) {
    if (is_for_all) ranks.all_gather(packed, stream);
    return;
  }
  is_for_all ? ranks.all_reduce(packed, stream) : ranks.reduce_scatter(packed, stream);
  context.ops.analyse(own, stream);
}

/// The sums replace the gradients.
class InPlaceReduction final : public BucketReduction {
 public:
  InPlaceReduction(const StoreContext& context, GradStore& gradients, const Format& format,
                   Reduction reduction)
      : context_(context),
        gradients_(gradients),
        dtype_(format.gradient_dtype),
        reduction_(reduction),
        is_flat_(format.gradients == Owner::optimizer) {}

  const ElementArray& sums() const override { return gradients_.array(); }

  void reduce(Index bucket, Round /*round*/, BlockStats* stats, Stream& stream) override {
    const Range whole = context_.layout.bucket(bucket);
    if (!is_flat_) return measure_shard(context_, bucket, sums().blocks(whole), stats, stream);
    sum_and_measure(context_, reduction_, bucket, gradients_.pack(whole, dtype_, stream), stats,
                    stream);
  }

 private:
  const StoreContext& context_;
  GradStore& gradients_;
  DType dtype_;
  Reduction reduction_;
  /// Or else they are a lone rank's own tensors, which are measured where they lie.
  bool is_flat_;
};

/// For the caller's gradients, which keep their values: a bucket is summed in the staging buffer.
class StagedReduction final : public BucketReduction {
 public:
  StagedReduction(const StoreContext& context, const Segment& segment, GradStore& gradients,
                  Reduction reduction)
      : context_(context),
        gradients_(gradients),
        reduction_(reduction),
        sums_(context.layout, segment, DType::fp32,
              context.allocate(bytes_of<float>(context.held_size(segment)))) {}

  const ElementArray& sums() const override { return sums_; }

  void reduce(Index bucket, Round /*round*/, BlockStats* stats, Stream& stream) override {
    const Range whole = context_.layout.bucket(bucket);
    const Range held = context_.held(bucket);
    const TensorView packed = gradients_.pack(whole, DType::fp32, stream);
    const BlockArray staged = block_array(packed, whole.begin);
    sum_and_measure(context_, reduction_, bucket, packed, stats, stream);
    context_.ops.copy_blocks({context_.blocks(held), staged, sums_.blocks(held), true}, stream);
    if (reduction_ == Reduction::allreduce) gradients_.unpack(packed, whole, stream);
  }

 private:
  const StoreContext& context_;
  GradStore& gradients_;
  Reduction reduction_;
  FlatArray sums_;
};

/// ZeRO-2 and ZeRO-3: each round is reduce-scattered, and the owner adds it to its sum.
class AccumulatingReduction final : public BucketReduction {
 public:
  AccumulatingReduction(const StoreContext& context, const Segment& segment, GradStore& gradients)
      : context_(context),
        gradients_(gradients),
        sums_(context.layout, segment, DType::fp32,
              context.allocate(bytes_of<float>(context.held_size(segment)))) {}

  const ElementArray& sums() const override { return sums_; }

  void reduce(Index bucket, Round round, BlockStats* stats, Stream& stream) override {
    const Range whole = context_.layout.bucket(bucket);
    const Range shard = context_.own_shard(bucket);
    const TensorView packed = gradients_.pack(whole, DType::fp32, stream);
    context_.communicator.reduce_scatter(packed, stream);
    context_.ops.accumulate(
        {.terms = packed.elements({shard.begin - whole.begin, shard.end - whole.begin}),
         .sum = sums_.flat(shard),
         .is_first = round.is_first},
        stream);
    if (round.is_last) measure_shard(context_, bucket, sums_.blocks(shard), stats, stream);
  }

 private:
  const StoreContext& context_;
  GradStore& gradients_;
  FlatArray sums_;
};

/// The owner adds each round's terms to its sum one at a time, so the transport only moves bytes.
class OrderedReduction final : public BucketReduction {
 public:
  OrderedReduction(const StoreContext& context, const Segment& segment, GradStore& gradients)
      : context_(context),
        gradients_(gradients),
        dtype_(segment.format.gradient_dtype),
        sums_(context.layout, segment, DType::fp32, allocate_sums(context, segment)) {}

  const ElementArray& sums() const override { return sums_; }

  void reduce(Index bucket, Round round, BlockStats* stats, Stream& stream) override {
    const Range whole = context_.layout.bucket(bucket);
    const Range shard = context_.own_shard(bucket);
    // What ranks without a term send is never read.
    const TensorView terms = flat_view(context_.terms.data(), dtype_, whole.size());
    context_.communicator.all_to_all(gradients_.pack(whole, dtype_, stream), terms, stream);
    context_.ops.accumulate({.terms = {terms.data, dtype_, round.terms, shard.size()},
                             .sum = sums_.flat(shard),
                             .is_first = round.is_first},
                            stream);
    if (!round.is_last) return;
    measure_shard(context_, bucket, sums_.blocks(shard), stats, stream);
    if (context_.stage == 0) context_.communicator.all_gather(sums_.flat(whole), stream);
  }

 private:
  static Buffer allocate_sums(const StoreContext& context, const Segment& segment) {
    const Index bytes = bytes_of<float>(context.held_size(segment));
    return context.stage > 0 ? context.allocate(bytes) : context.allocate_for_collectives(bytes);
  }

  const StoreContext& context_;
  GradStore& gradients_;
  DType dtype_;
  FlatArray sums_;
};

}  // namespace

bool keeps_sums_apart(const Format& format, const Options& options, int ranks) {
  return has_rounds(options) || (format.gradients != Owner::optimizer && ranks > 1);
}

std::unique_ptr<BucketReduction> make_bucket_reduction(const StoreContext& context,
                                                       const Segment& segment, GradStore& gradients,
                                                       const Options& options) {
  const Reduction reduction = options.reduction;
  if (reduction == Reduction::ordered)
    return std::make_unique<OrderedReduction>(context, segment, gradients);
  if (has_rounds(options))
    return std::make_unique<AccumulatingReduction>(context, segment, gradients);
  if (keeps_sums_apart(segment.format, options, context.world.size()))
    return std::make_unique<StagedReduction>(context, segment, gradients, reduction);
  return std::make_unique<InPlaceReduction>(context, gradients, segment.format, reduction);
}

}  // namespace lockstep
