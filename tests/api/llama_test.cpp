// The example's Llama, built from the public layers, against a run of `transformers`.

#include "llama/llama.hpp"

#include "api/support.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"
#include "io/weight_files.hpp"

namespace lockstep::test {
namespace {

using Names = std::vector<std::string>;

/// For each of the example's parameters, the tensors of `transformers` that are its rows.
std::vector<Names> llama_tensors(Index layers) {
  std::vector<Names> all{{"model.embed_tokens"}};
  for (Index layer = 0; layer < layers; ++layer) {
    for (Names names : {Names{"input_layernorm"},
                        Names{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                        Names{"self_attn.o_proj"}, Names{"post_attention_layernorm"},
                        Names{"mlp.gate_proj", "mlp.up_proj"}, Names{"mlp.down_proj"}}) {
      for (std::string& name : names) name = fmt::format("model.layers.{}.{}", layer, name);
      all.push_back(names);
    }
  }
  all.insert(all.end(), {{"model.norm"}, {"lm_head"}});
  return all;
}

template <class Read>
Values rows_of(const Names& names, const Read& read) {
  Values values;
  for (const std::string& name : names)
    std::ranges::copy(read(name + ".weight"), std::back_inserter(values));
  return values;
}

Values minus(Values values, const Values& start) {
  std::ranges::transform(values, start, values.begin(), std::minus{});
  return values;
}

class ExampleLlama : public testing::Test {
 protected:
  /// Returns the summed loss of this rank's sequences, of which it has at least one.
  double backward(Index step, ShardedAdamW& optimizer) {
    std::vector<std::int32_t> tokens;
    std::vector<std::int32_t> targets;
    for (Index window = step * batch + rank(); window < (step + 1) * batch; window += ranks()) {
      std::copy_n(&text[window * seq_len], seq_len, std::back_inserter(tokens));
      std::copy_n(&text[window * seq_len + 1], seq_len, std::back_inserter(targets));
    }
    count = std::ssize(tokens);
    const Shape shape{count / seq_len, seq_len};
    loss.set_target(view(targets, shape));
    const Tensor sum =
        loss.forward(model.forward(view(tokens, shape), nn::Mode::training), nn::Mode::training);
    model.zero_gradients();
    model.backward_and_reduce(loss.backward(optimizer.loss_scale()), optimizer);
    return values_in(sum).front();
  }

  const std::string folder = fixture("parity/llama");
  const Json expected = Json::parse(read_file(folder + "/expected.json"));
  const std::string text = read_file(fixture("parity/text.txt"));
  const Index batch = expected["global_batch"];
  const Index seq_len = expected["seq_len"];
  const LlamaConfig config{.vocabulary = 128,
                           .layers = 2,
                           .width = 20,
                           .heads = 4,
                           .kv_heads = 2,
                           .head_size = 10,
                           .mlp_width = 27,
                           .norm_epsilon = 0.01F,
                           .rope = {90, Rope::Scaling::llama3, 8, 1, 4, 32},
                           .padding_token = 101};
  nn::Sequential model = make_llama(context(), config);
  nn::CrossEntropy loss{context(), nn::Total::sum};
  Index count = 0;
};

TEST_F(ExampleLlama, FollowsTransformersInLossesNormsMomentsAndWeights) {
  if (ranks() > batch) GTEST_SKIP() << "needs a sequence for each rank";
  const std::vector<Names> tensors = llama_tensors(config.layers);
  const WeightFiles files(folder + "/start");
  const auto first = [&](const std::string& name) { return files.holder_of(name).read(name); };
  const std::vector<Parameter> parameters = model.parameters();
  EXPECT_EQ(parameters.size(), tensors.size());
  for (std::size_t id = 0; id < tensors.size(); ++id)
    fill(std::get<Tensor>(parameters[id].value), rows_of(tensors[id], first));

  const double lr = expected["lr"];
  ShardedAdamW optimizer(shared_world(), parameters,
                         {.adamw = {.lr = lr,
                                    .beta2 = expected["beta2"],
                                    .eps = expected["eps"],
                                    .weight_decay = expected["weight_decay"]},
                          .max_norm = expected["clip"],
                          .schedule = {ScheduleKind::cosine, expected["warmup"], expected["steps"],
                                       expected["min_lr"].get<double>() / lr},
                          .bucket_size = 1,
                          .check_every = 3});
  Values losses;
  Values norms;
  for (Index step = 0; step < expected["steps"]; ++step) {
    losses.push_back(0);
    const double own = backward(step, optimizer);
    norms.push_back(optimizer.step({.count = count}).grad_norm());
    for (const double sum : world().all_gather(own))
      losses.back() += sum / static_cast<double>(batch * seq_len);
  }
  EXPECT_TRUE(are_close(losses, expected["losses"].get<Values>(), 1e-5));
  EXPECT_TRUE(are_close(norms, expected["norms"].get<Values>(), 1e-4));

  const SafetensorsReader end(folder + "/end.safetensors");
  for (ParamId id = 0; id < std::ssize(tensors); ++id) {
    for (const auto& [quantity, prefix] :
         {std::pair{Quantity::master, "master/"}, {Quantity::m, "m/"}, {Quantity::v, "v/"}}) {
      const Values theirs = rows_of(
          tensors[id], [&, at = prefix](const std::string& name) { return end.read(at + name); });
      // Weights are compared by how far they have moved.
      const Values start =
          quantity == Quantity::master ? rows_of(tensors[id], first) : Values(theirs.size());
      EXPECT_LT(
          relative_distance(minus(state_of(optimizer, quantity, id), start), minus(theirs, start)),
          1e-3)
          << prefix << tensors[id].front();
    }
  }
}

}  // namespace
}  // namespace lockstep::test
