#include "doctor/checks.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "doctor/kernel_trials.hpp"
#include "doctor/muon_trials.hpp"
#include "doctor/trial.hpp"
#include "optim/rules/adamw.hpp"
#include "optim/step_engine.hpp"
#include "optim/store/whole_tensors.hpp"

namespace lockstep::doctor {
namespace {

using Attempt = std::function<std::string(DType)>;

/// Every rank tries every dtype, so that none is missed in a collective.
Finding check(const HostGroup& world, std::string name, const Attempt& attempt) {
  std::string own;
  for (const DType dtype : kAllDTypes) {
    const std::string fault = attempt(dtype);
    if (own.empty() && !fault.empty()) own = fmt::format("on rank {}: {}", world.rank(), fault);
  }
  for (const std::string& fault : world.all_gather(own)) {
    if (!fault.empty()) return {std::move(name), fault};
  }
  return {std::move(name), {}};
}

/// For an attempt inside which no other rank waits, so that an error is one more finding.
Finding check_alone(const HostGroup& world, std::string name, const Attempt& attempt) {
  return check(world, std::move(name), [&](DType dtype) -> std::string {
    try {
      return attempt(dtype);
    } catch (const Error& error) {
      return error.what();
    }
  });
}

std::string try_matmuls(const Backend& backend, DType dtype, bool fast) {
  constexpr Index kOdd = 261;
  for (MatmulCase shape :
       {MatmulCase{.m = 96, .n = 136, .k = 72, .bias = true},
        MatmulCase{.m = 96, .n = 136, .k = 72, .bias = true, .ending = Ending::addend},
        MatmulCase{.m = 96, .n = 136, .k = 72, .bias = true, .ending = Ending::gelu},
        MatmulCase{
            .m = 96, .n = 136, .k = 72, .transpose_b = true, .ending = Ending::gelu_gradient},
        MatmulCase{.m = 33, .n = 47, .k = kOdd, .transpose_a = true, .ending = Ending::accumulate},
        MatmulCase{
            .m = 96, .n = 136, .k = 264, .transpose_a = true, .bias_grad = BiasGradient::Source::a},
        MatmulCase{.m = 96,
                   .n = 136,
                   .k = 264,
                   .transpose_a = true,
                   .ending = Ending::accumulate,
                   .bias_grad = BiasGradient::Source::b},
        MatmulCase{.m = 64, .n = kOdd, .k = 32, .transpose_b = true, .padded = Padded::c},
        MatmulCase{.m = kOdd, .n = 32, .k = 64, .transpose_a = true, .padded = Padded::a},
        MatmulCase{.m = 64, .n = 32, .k = kOdd, .padded = Padded::a}}) {
    shape.rounds_inside = fast;
    // A transposed left operand makes a weight's gradient.
    const std::string fault =
        try_matmul(backend, dtype, shape.transpose_a ? DType::fp32 : dtype, shape);
    if (!fault.empty()) return fault;
  }
  return {};
}

/// One rank's array before a collective, and what each collective makes of all ranks' arrays.
class CollectiveTrial {
 public:
  CollectiveTrial(const StepContext& context, DType dtype)
      : context_(context),
        memory_(context.communicator.allocate(kPiece * context.world.size() * size_of(dtype))),
        data_(memory_.view(dtype)),
        trial_(context.device, context.stream) {
    Values own;
    for (int piece = 0; piece < ranks(); ++piece)
      std::ranges::copy(input(rank(), piece), std::back_inserter(own));
    context.stream.copy_now(data_.data, encode(own, dtype).data(), data_.bytes());
  }

  std::string reduce_scatter() {
    context_.communicator.reduce_scatter(data_, context_.stream);
    trial_.expect("the sum", piece_of(data_, rank()), sum_of(rank()), 0);
    return trial_.fault();
  }

  std::string all_reduce() {
    context_.communicator.all_reduce(data_, context_.stream);
    for (const int piece : {0, rank(), ranks() - 1})
      trial_.expect("the sum", piece_of(data_, piece), sum_of(piece), 0);
    return trial_.fault();
  }

  std::string all_gather() {
    context_.communicator.all_gather(data_, context_.stream);
    return expect_pieces(data_, [](int piece) { return input(piece, piece); });
  }

  std::string all_to_all() {
    const TensorView received = trial_.blank(data_.dtype, 1, data_.size());
    context_.communicator.all_to_all(data_, received, context_.stream);
    return expect_pieces(received, [this](int piece) { return input(piece, rank()); });
  }

  std::string broadcast() {
    context_.communicator.broadcast(data_, ranks() - 1, context_.stream);
    return expect_pieces(data_, [this](int piece) { return input(ranks() - 1, piece); });
  }

 private:
  static constexpr Index kPiece = 4099;

  int rank() const { return context_.world.rank(); }
  int ranks() const { return context_.world.size(); }
  static Values input(int source, int piece) {
    return small_integers(kPiece, (Index{source} << 32) + piece);
  }
  static TensorView piece_of(TensorView array, int piece) {
    return array.elements({piece * kPiece, (piece + 1) * kPiece});
  }

  Values sum_of(int piece) const {
    Values sum(kPiece);
    for (int source = 0; source < ranks(); ++source)
      std::ranges::transform(sum, input(source, piece), sum.begin(), std::plus{});
    return sum;
  }

  std::string expect_pieces(TensorView array, const std::function<Values(int)>& expected) {
    for (int piece = 0; piece < ranks(); ++piece) {
      trial_.expect_exactly(fmt::format("piece {}", piece), piece_of(array, piece),
                            expected(piece));
    }
    return trial_.fault();
  }

  StepContext context_;
  Buffer memory_;
  TensorView data_;
  Trial trial_;
};

std::string try_steps(const StepContext& context, DType weight_dtype, DType gradient_dtype) {
  Trial trial(context.device, context.stream);
  // One tensor in the flat buffers, and one as if in a caller's.
  const Format flat{.weight_dtype = weight_dtype,
                    .gradient_dtype = gradient_dtype,
                    .master = weight_dtype != DType::fp32,
                    .rule = &adamw_rule()};
  const Format callers{.weight_dtype = weight_dtype,
                       .gradient_dtype = gradient_dtype,
                       .rule = &adamw_rule(true),
                       .weights = Owner::caller,
                       .gradients = Owner::caller};
  const Index size = context.world.size() * (kBlockSize + 3);
  const std::vector<TensorPlan> tensors{{.name = "matrix", .shape = {size}, .format = flat},
                                        {.name = "bias",
                                         .shape = {size},
                                         .format = callers,
                                         .options = {.decays = false},
                                         .weights = trial.blank(weight_dtype, 1, size).data,
                                         .gradients = trial.blank(gradient_dtype, 1, size).data}};
  StepEngine optimizer(
      context, {tensors, context.world.size(), 1},
      {.max_norm = 1, .loss_scaling = {.initial = 8, .dynamic = true}, .check_every = 1});
  for (const ParamId id : {0, 1}) {
    const Values values = random_values(size, id);
    write_whole(optimizer.settled_state(), "master", id,
                std::vector<float>(values.begin(), values.end()));
  }
  for (const Index step : {0, 1, 2}) {
    for (const ParamId id : {0, 1}) {
      const TensorView gradient = optimizer.gradients(id);
      Values values = random_values(gradient.size(), 3 * Index{context.world.rank()} + step);
      if (step == 1 && context.world.is_root()) values.back() = kNan;
      context.stream.copy_now(gradient.data, encode(values, gradient_dtype).data(),
                              gradient.bytes());
    }
    try {
      optimizer.step();
    } catch (const Error& error) {
      if (error.reach() != Reach::all_ranks) throw;
      return error.what();
    }
  }
  return {};
}

}  // namespace

void check_kernels(const HostGroup& world, const Backend& backend, bool fast,
                   const Report& report) {
  const auto run = [&](const std::string& name, const Attempt& attempt) {
    report(check_alone(world, fast ? name + ", fast paths" : name, attempt));
  };
  run("products", [&](DType dtype) { return try_matmuls(backend, dtype, fast); });
  run("attention", [&](DType dtype) { return try_attention(backend, dtype, {72, 2, 64, fast}); });
  run("grouped attention",
      [&](DType dtype) { return try_attention(backend, dtype, {40, 4, 32, fast, 2}); });
  run("sliding-window attention",
      [&](DType dtype) { return try_attention(backend, dtype, {40, 2, 32, fast, 1, {}, 9}); });
  if (fast) return;
  run("dropout", [&](DType dtype) { return try_scale(backend, dtype, 136, 0.25); });
  run("GELU", [&](DType dtype) { return try_gelu(backend, dtype); });
  run("ReLU and GELU alone", [&](DType dtype) { return try_nonlinearities(backend, dtype); });
  run("squared error", [&](DType dtype) { return try_squared_error(backend, dtype, 5003); });
  run("sums", [&](DType dtype) { return try_sums(backend, dtype, 300, 136); });
  run("layer norm", [&](DType dtype) { return try_layer_norm(backend, dtype, {40, 136, true}); });
  run("RMS norm",
      [&](DType dtype) { return try_layer_norm(backend, dtype, {40, 136, true, true}); });
  run("SwiGLU", [&](DType dtype) { return try_swiglu(backend, dtype, 136); });
  run("rotation", [&](DType dtype) { return try_rotation(backend, dtype, 64); });
  run("embedding", [&](DType dtype) { return try_embedding(backend, dtype, 24); });
  run("Muon", [&](DType dtype) {
    Trial trial(*backend.device, backend.device->main_stream());
    try_muon_passes(trial, *backend.optimizer_ops, dtype, 5003);
    if (dtype != DType::fp16)
      try_orthogonalization(trial, *backend.optimizer_ops, {dtype, 72, 24, 2});
    return trial.fault();
  });
  run("cross-entropy", [&](DType dtype) { return try_cross_entropy(backend, dtype, 1029, 3); });
}

void check_attention_repeats(const HostGroup& world, const Backend& backend, Index seq_len,
                             const Report& report) {
  report(check_alone(world, "attention's same bits", [&](DType dtype) {
    return try_attention_twice(backend, dtype, {seq_len, 4, 64, true, 2});
  }));
}

void check_collectives(const StepContext& context, const Report& report) {
  const auto run = [&](const char* name, std::string (CollectiveTrial::*collective)()) {
    report(check(context.world, name,
                 [&](DType dtype) { return (CollectiveTrial(context, dtype).*collective)(); }));
  };
  run("reduce-scatter", &CollectiveTrial::reduce_scatter);
  run("all-reduce", &CollectiveTrial::all_reduce);
  run("all-gather", &CollectiveTrial::all_gather);
  run("all-to-all", &CollectiveTrial::all_to_all);
  run("broadcast", &CollectiveTrial::broadcast);
}

void check_step(const StepContext& context, const Report& report) {
  for (const DType gradients : kAllDTypes) {
    report(check(context.world, fmt::format("step, {} gradients", name_of(gradients)),
                 [&](DType weights) { return try_steps(context, weights, gradients); }));
  }
}

}  // namespace lockstep::doctor
