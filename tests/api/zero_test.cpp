// ZeRO-2 and ZeRO-3 through the public API, with more units than the pools hold.

#include <filesystem>

#include "api/support.hpp"
#include "io/weight_files.hpp"

namespace lockstep::test {
namespace {

/// Six units, of which the first is tied, the third frozen, and the fourth has three formats.
class Chain {
 public:
  static constexpr ParamId kTensors = 8;
  static constexpr ParamId kFrozen = 2;
  static constexpr ParamId kCallers = 5;

  explicit Chain(Options options)
      : optimizer(shared_world(), parameters(), checked(std::move(options))) {
    optimizer.initialize([](ParamId id, Index first, std::span<float> values) {
      std::copy_n(random_values(size_of_tensor(id), id, DType::bf16).begin() + first, values.size(),
                  values.begin());
    });
  }

  /// A tensor's gradient is its weight times a number from the forward pass, all of whose terms are
  /// exact.
  void micro_batch(Index number) {
    double product = 1;
    for (ParamId id = 0; id < kTensors; ++id) product *= weight_of(id).back() > 0 ? 1 : -1;
    for (ParamId id = kTensors - 1; id >= 0; --id) {
      if (id == kFrozen) continue;
      if (id == 6 && number % 2 == 1) {
        optimizer.no_gradient(id);
        continue;
      }
      Values gradient = weight_of(id);
      for (double& value : gradient) value *= product * static_cast<double>(1 + number);
      fill(optimizer.gradient(id), gradient);
      for (int use = 0; use < (id == 0 ? 2 : 1); ++use) optimizer.finish_gradient(id);
    }
    optimizer.end_micro_batch();
  }

  std::string train(Index micro_batches, int steps = 3) {
    for (int step = 0; step < steps; ++step) {
      for (Index number = rank(); number < micro_batches; number += ranks()) micro_batch(number);
      EXPECT_FALSE(optimizer.step().skipped());
    }
    return optimizer.state_hash();
  }

  Values weight_of(ParamId id) {
    Values values = values_in(optimizer.acquire_weight(id));
    optimizer.release_weight(id);
    return values;
  }

  static Index size_of_tensor(ParamId id) { return 5000 + 777 * id; }

  ShardedAdamW optimizer;

 private:
  static Options checked(Options options) {
    options.adamw.lr = 0.1;
    options.max_norm = 1;
    options.check_every = options.compare_every = 2;
    return options;
  }

  static std::vector<Parameter> parameters() {
    std::vector<Parameter> all;
    for (ParamId id = 0; const Index unit : {0, 1, 2, 3, 3, 3, 4, 5}) {
      const Shape shape{size_of_tensor(id)};
      all.push_back({.name = fmt::format("t{}", id),
                     .value = Flat{shape, id == 4 ? DType::bf16 : DType::fp32},
                     .grad = Flat{shape},
                     .frozen = id == kFrozen,
                     .uses = id == 0 ? 2 : 1,
                     .unit = unit});
      ++id;
    }
    all[kCallers].value = context().zeros({size_of_tensor(kCallers)});
    all[kCallers].grad = context().zeros({size_of_tensor(kCallers)});
    return all;
  }
};

Options ordered_at(int stage, Index micro_batches) {
  return {.reduction = Reduction::ordered, .micro_batches = micro_batches, .zero = stage};
}

TEST(Zero, S18EveryStageAndPoolGivesTheBitsOfStageOne) {
  const Index micro_batches = ranks() + 1;
  const std::string expected = Chain(ordered_at(1, micro_batches)).train(micro_batches);
  for (const int stage : {2, 3}) {
    for (const int pooled_units : {1, 2, 3}) {
      Options options = ordered_at(stage, micro_batches);
      options.pooled_units = pooled_units;
      options.overlap = pooled_units != 3;
      EXPECT_EQ(Chain(options).train(micro_batches), expected) << stage << " " << pooled_units;
    }
  }
}

TEST(Zero, S17IdleRanksAndGroupsChangeOnlyTheRounding) {
  for (const Index micro_batches : {1, 2 * ranks() + 1}) {
    Chain expected(ordered_at(1, micro_batches));
    expected.train(micro_batches, 2);
    for (const int stage : {2, 3}) {
      Chain chain({.micro_batches = micro_batches,
                   .zero = stage,
                   .shard_ranks = stage == 3 && micro_batches > 1 ? std::max(1, ranks() / 2) : 0});
      chain.train(micro_batches, 2);
      for (const ParamId id : {0, 4, 5, 6, 7})
        EXPECT_LT(relative_distance(state_of(chain.optimizer, Quantity::m, id),
                                    state_of(expected.optimizer, Quantity::m, id)),
                  1e-4);
    }
  }
}

TEST(Zero, TheCallersWeightsAreUpToDateAfterAStepThoughShardedOnesFollowThem) {
  Chain chain({.zero = 3});
  const Tensor callers = chain.optimizer.weight(Chain::kCallers);
  chain.optimizer.end_inference();
  for (int step = 0; step < 3; ++step) {
    chain.micro_batch(0);
    chain.optimizer.step();
    const Values seen = values_in(callers);
    EXPECT_EQ(seen, state_of(chain.optimizer, Quantity::master, Chain::kCallers)) << step;
  }
}

TEST(Zero, R1ACheckpointLoadsAtAnyStage) {
  const SharedFolder folder;
  Chain saved(ordered_at(3, 2));
  saved.train(2, 1);
  saved.optimizer.save(folder / "a");
  const std::string expected = saved.train(2, 1);
  for (const int stage : {0, 1, 2, 3}) {
    Chain loaded(ordered_at(stage, 2));
    // What is in the pool must not outlast the load.
    loaded.weight_of(0);
    loaded.optimizer.end_inference();
    static_cast<void>(loaded.optimizer.load(folder / "a"));
    EXPECT_EQ(loaded.train(2, 1), expected) << stage;
  }
}

TEST(Zero, R9AShardThatDiffersBetweenGroupsIsNamedAndNeverSaved) {
  if (ranks() == 1) GTEST_SKIP() << "a lone rank has one copy";
  const SharedFolder folder;
  const int group = ranks() == 4 ? 2 : 1;
  Chain chain({.zero = 3, .shard_ranks = group});
  chain.optimizer.initialize([group](ParamId id, Index /*first*/, std::span<float> values) {
    std::ranges::fill(values, id == 7 && rank() == group ? 2.0F : 1.0F);
  });
  EXPECT_THAT([&] { chain.optimizer.save(folder / "a"); },
              throws<Error>(fmt::format("master weight of t7 on rank {} differ", group)));
}

TEST(Zero, AnExportIsShardedWithItsIndexBeyondTheGivenSize) {
  const SharedFolder folder;
  Chain chain({.zero = 3});
  chain.optimizer.export_weights(folder / "whole");
  chain.optimizer.export_weights(folder / "shards", {}, 60'000);
  EXPECT_EQ(WeightFiles(folder / "whole").path().filename(), "model.safetensors");
  EXPECT_TRUE(std::filesystem::exists(folder / "shards/model-00006-of-00006.safetensors"));
  for (const char* name : {"whole", "shards"}) {
    const WeightFiles files(folder / name);
    for (ParamId id = 0; id < Chain::kTensors; ++id) {
      const std::string tensor = fmt::format("t{}", id);
      EXPECT_EQ(files.holder_of(tensor).read(tensor),
                floats(random_values(Chain::size_of_tensor(id), id, DType::bf16)));
    }
  }
  EXPECT_THAT([&] { chain.optimizer.export_weights(folder / "twice", std::array{1, 1}); },
              throws<MismatchError>("t1 twice"));
}

TEST(Zero, AnExportReplacesAllOfAnEarlierOne) {
  const SharedFolder folder;
  Chain chain({.zero = 3});
  for (const auto& [shard_bytes, file_count] :
       {std::pair{1'000'000, 1}, {60'000, 7}, {1, 9}, {1'000'000, 1}}) {
    chain.train(ranks(), 1);
    chain.optimizer.export_weights(folder / "model", {}, shard_bytes);
    EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder / "model")),
              file_count);
    const std::vector<float> exported = WeightFiles(folder / "model").holder_of("t1").read("t1");
    EXPECT_EQ(exported, floats(state_of(chain.optimizer, Quantity::master, 1)));
  }
}

TEST(Zero, AWeightThatIsReadJustBeforeTheStepNeedsItsInferenceEnded) {
  Chain chain({.zero = 3});
  chain.micro_batch(rank());
  chain.weight_of(0);
  EXPECT_THAT([&] { chain.optimizer.step(); }, throws<UsageError>("end_inference()"));
  chain.optimizer.end_inference();
  chain.optimizer.step();
  Chain undisturbed({.zero = 3});
  EXPECT_EQ(chain.train(ranks(), 1), undisturbed.train(ranks(), 2));
}

TEST(Zero, CombinationsThatAreNotBuiltAreRefusedByName) {
  const auto make = [](const Options& options) { return [=] { Chain{options}; }; };
  EXPECT_THAT(make({.zero = 4}), throws<OptionError>("`zero`"));
  EXPECT_THAT(make({.sharded = false, .zero = 2}), throws<OptionError>("`sharded`"));
  EXPECT_THAT(make({.reduction = Reduction::allreduce, .zero = 2}),
              throws<OptionError>("allreduce"));
  EXPECT_THAT(make({.reduction = Reduction::ordered, .micro_batches = 1, .shard_ranks = 1}),
              throws<OptionError>("`shard_ranks` cannot go with"));
  EXPECT_THAT(make({.zero = 0, .shard_ranks = 1}), throws<OptionError>("`shard_ranks` needs"));
  EXPECT_THAT(make({.shard_ranks = ranks() + 1}), throws<OptionError>("must divide"));
}

TEST(Zero, AModelThatBreaksTheOrderOfUnitsIsToldSo) {
  Chain chain({.zero = 3});
  ShardedAdamW& optimizer = chain.optimizer;
  const SharedFolder folder;
  optimizer.acquire_weight(1);
  EXPECT_THAT([&] { optimizer.weight(3); }, throws<UsageError>("t1 must be released"));
  EXPECT_THAT([&] { optimizer.step(); }, throws<UsageError>("must be released first"));
  optimizer.release_weight(1);
  EXPECT_THAT([&] { optimizer.release_weight(1); }, throws<UsageError>("was not acquired"));
  EXPECT_THAT([&] { optimizer.save(folder / "a"); }, throws<UsageError>("end_inference()"));
  optimizer.end_inference();
  EXPECT_THAT([&] { optimizer.broadcast_weights(); }, throws<UsageError>("initialize()"));

  EXPECT_THAT([&] { optimizer.finish_gradient(7); },
              throws<UsageError>("gradient() must be called"));
  fill(optimizer.gradient(7), Values(Chain::size_of_tensor(7), 1));
  EXPECT_THAT([&] { optimizer.gradient(3); }, throws<UsageError>("t7 must be finished"));
  optimizer.finish_gradient(7);
  optimizer.weight(7);
  optimizer.weight(1);
  EXPECT_THAT([&] { optimizer.weight(7); }, throws<UsageError>("out of turn"));
  EXPECT_THAT([&] { optimizer.gradient(6); }, throws<UsageError>("passed over"));
  EXPECT_FALSE(optimizer.step().skipped());
  EXPECT_THAT(optimizer.update_counts(), testing::ElementsAre(0, 0, 0, 0, 0, 1, 0, 1));
}

TEST(Zero, ZeroGradientsClearsEachUnitAsItIsClaimed) {
  Chain chain({.micro_batches = ranks(), .zero = 2});
  chain.train(ranks(), 1);
  chain.optimizer.zero_gradients();
  for (const ParamId id : {7, 6, 3}) {
    EXPECT_THAT(values_in(chain.optimizer.gradient(id)), testing::Each(0));
    fill(chain.optimizer.gradient(id), Values(Chain::size_of_tensor(id), 1));
    chain.optimizer.finish_gradient(id);
  }
  chain.optimizer.end_micro_batch();
  chain.optimizer.step();
}

TEST(Zero, ThePublicLayersLeaseByThemselvesWithATiedHeadAndAFrozenNorm) {
  const auto train = [](int stage) {
    nn::Sequential model(context());
    const Parameter table = model.add<nn::Embedding>(11, 16, nn::Normal{}).parameters().front();
    for (std::uint64_t block = 0; block < 4; ++block) {
      auto& mlp = model.add<nn::Residual>();
      mlp.add<nn::RMSNorm>(16);
      mlp.add<nn::Linear>(16, 32, nn::Kaiming{block});
      mlp.add<nn::SwiGLU>();
    }
    model.add<nn::Linear>(table);
    std::vector<Parameter> parameters = stage < 2 ? model.parameters() : model.sharded_parameters();
    parameters[1].frozen = true;
    ShardedAdamW optimizer(shared_world(), parameters, ordered_at(stage, 3));
    if (stage >= 2) model.attach(optimizer);
    EXPECT_EQ(model.parameters().empty(), stage >= 2);
    nn::CrossEntropy loss(context());
    for (std::int32_t step = 0; step < 2; ++step) {
      for (std::int32_t number = rank(); number < 3; number += ranks()) {
        const std::vector<std::int32_t> ids{number, step, 7, 10};
        loss.set_target(view(ids));
        loss.forward(model.forward(view(ids), nn::Mode::training), nn::Mode::training);
        model.zero_gradients();
        model.backward(loss.backward(optimizer.loss_scale()));
        optimizer.end_micro_batch();
      }
      optimizer.step();
      if (rank() == 0) model.forward(view(&step, {1}), nn::Mode::inference);
      optimizer.end_inference();
    }
    Values moments;
    for (ParamId id = 2; id <= std::ssize(parameters); ++id)
      std::ranges::copy(
          state_of(optimizer, Quantity::m, static_cast<ParamId>(id % parameters.size())),
          std::back_inserter(moments));
    return moments;
  };
  const Values expected = train(1);
  for (const int stage : {2, 3}) EXPECT_LT(relative_distance(train(stage), expected), 1e-6);
}

}  // namespace
}  // namespace lockstep::test
