#include <algorithm>
#include <cmath>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "model/frozen_weights.hpp"
#include "train/inputs.hpp"
#include "train/model_runner.hpp"
#include "train/sampler.hpp"

namespace lockstep {
namespace {

constexpr Index kByteValues = 256;

struct SampleSettings {
  std::string model;
  std::string prompt;
  Index tokens = 500;
  Index seed = 0;
  Sampling sampling;
};

void check(const SampleSettings& settings) {
  const Sampling& sampling = settings.sampling;
  require(settings.tokens >= 0, "--tokens must not be negative, not {}", settings.tokens);
  require(sampling.top_k >= 0, "--top-k must not be negative, not {}", sampling.top_k);
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature),
          "--temperature must be finite and not negative, not {}", sampling.temperature);
}

std::vector<Token> tokens_of(const std::string& prompt, Index vocabulary) {
  std::vector<Token> tokens;
  for (const unsigned char byte : prompt.empty() ? "\n" : prompt) {
    require(byte < vocabulary, "--prompt: byte {} is outside the model's vocabulary of {}", byte,
            vocabulary);
    tokens.push_back(byte);
  }
  return tokens;
}

ModelSource open_byte_model(const std::string& name) {
  ModelSource source = open_trained_model(name);
  require(!source.has_tokenizer(),
          "--model: {} has a tokenizer of its own, and only byte-level models can be sampled; "
          "generate with transformers",
          name);
  return source;
}

void write_sample(const SampleSettings& settings, const ModelConfig& config, ModelRunner& runner,
                  std::vector<Token> text, const Console& console) {
  const Random random = Random(settings.seed).fork("sample");
  console.result(settings.prompt);
  for (Index count = 0; count < settings.tokens; ++count) {
    const auto context = std::span(text).last(std::min(std::ssize(text), config.context));
    std::vector<float> logits = runner.next_logits(context);
    logits.resize(std::min(config.vocabulary, kByteValues));
    text.push_back(draw_token(logits, settings.sampling, random.uniform(count)));
    console.result(std::string(1, static_cast<char>(text.back())));
  }
  console.result("\n");
}

}  // namespace

void run_sample(const Invocation& call) {
  SampleSettings settings;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  CommandLine options("sample", "Write text with a byte-level model");
  options.add_path("--model", settings.model, "A Hugging Face folder");
  options.add("--prompt", settings.prompt, "The text to go on from (default: a new line)");
  options.add_count("--tokens", settings.tokens, "Bytes to write");
  options.add("--temperature", settings.sampling.temperature, "0 always takes the likeliest byte");
  options.add("--top-k", settings.sampling.top_k, "Draw from so many likeliest bytes; 0 for all");
  options.add("--seed", settings.seed, "Of the draws");
  options.make_required("--model");
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const World ranks = call.start(hardware);
  const Runtime& runtime = runtime_of(ranks);
  const HostGroup& world = call.world;
  world.run_and_sync_errors([&] { check(settings); });
  const ModelSource source =
      world.run_and_sync_errors([&] { return open_byte_model(settings.model); });
  const ModelConfig& config = source.config();
  const auto prompt =
      world.run_and_sync_errors([&] { return tokens_of(settings.prompt, config.vocabulary); });
  const Index longest =
      std::min(config.context, std::ssize(prompt) + std::min(settings.tokens, config.context));
  const auto weights = world.run_and_sync_errors([&] {
    require_room_to_infer(source, longest, runtime);
    return std::make_unique<FrozenWeights>(runtime.device(), runtime.stream(), source);
  });
  if (!world.is_root()) return;

  ModelRunner runner(runtime, source.model(), *weights, DType::fp32, longest);
  write_sample(settings, config, runner, prompt, call.console);
}

}  // namespace lockstep
