#include <algorithm>
#include <cmath>
#include <utility>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "cli/text_codec.hpp"
#include "comm/activity.hpp"
#include "io/json.hpp"
#include "model/frozen_weights.hpp"
#include "train/inputs.hpp"
#include "train/model_lookup.hpp"
#include "train/model_runner.hpp"
#include "train/sampler.hpp"

namespace lockstep {
namespace {

struct SampleSettings {
  ModelRequest model;
  /// As `--tokenizer bytes` says.
  bool reads_bytes = false;
  PromptText prompt;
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
  require(!settings.prompt.is_chat || !settings.prompt.text.empty(), "--chat needs a --prompt");
  require(settings.prompt.is_chat || settings.prompt.system.empty(), "--system needs --chat");
}

/// Spells out the control characters in a stream of UTF-8, but for newlines and tabs.
class TerminalFilter {
 public:
  std::string operator()(std::string_view text) {
    constexpr unsigned char kLeadOfC1 = 0xc2;
    std::string shown;
    for (const unsigned char byte : text) {
      const bool follows_lead = std::exchange(has_held_lead_, byte == kLeadOfC1);
      const bool is_c1 = follows_lead && byte >= 0x80 && byte < 0xa0;
      if (follows_lead && !is_c1) shown += static_cast<char>(kLeadOfC1);
      if (is_c1 || byte == 0x7f || (byte < ' ' && byte != '\n' && byte != '\t')) {
        shown += fmt::format("\\x{:02x}", byte);
      } else if (!has_held_lead_) {
        shown += static_cast<char>(byte);
      }
    }
    return shown;
  }

 private:
  bool has_held_lead_ = false;
};

/// Older exports do not say what they were trained on, and are judged by their first prediction.
void require_byte_model(const ModelSource& source, std::span<const float> logits) {
  const Json kind = Json::parse(source.config_file().text).value(kTokenKindField, Json());
  const float peak = std::ranges::max(logits);
  double for_bytes = 0;
  for (std::size_t token = 0; token < logits.size(); ++token)
    for_bytes += (token < 256 ? 1 : -1) * std::exp(double{logits[token] - peak});
  require(
      kind == "bytes" || (kind != "ids" && !std::isless(for_bytes, 0)),
      "--model: {} {} trained on token ids, and has no tokenizer; give the --tokenizer that made "
      "them, or --tokenizer bytes",
      source.name(), kind == "ids" ? "was" : "seems to have been");
}

void write_sample(const SampleSettings& settings, const ModelSource& source, const Runtime& runtime,
                  const Console& console) {
  require(!settings.reads_bytes || !source.has_tokenizer(),
          "--tokenizer: {} has a tokenizer of its own", source.name());
  const ModelConfig& config = source.config();
  const std::unique_ptr<TextCodec> codec = make_text_codec(source);
  auto [text, vocabulary, stops] = codec->encode(settings.prompt);
  const Index longest =
      std::min(config.context, std::ssize(text) + std::min(settings.tokens, config.context));
  const double cache_bytes = static_cast<double>(config.layers * longest) *
                             static_cast<double>(bytes_of<float>(config.qkv_width()));
  require_room_to_infer(source, DType::fp32, longest, runtime, cache_bytes);
  FrozenWeights weights(runtime.backend(), runtime.stream(), source, DType::fp32);
  ModelRunner runner(runtime, source.model(), weights, DType::fp32, longest);
  const auto next_logits = [&](std::span<const Token> tokens) {
    return runner.next_logits(tokens.last(std::min(std::ssize(tokens), config.context)));
  };
  if (!source.has_tokenizer() && !settings.reads_bytes)
    require_byte_model(source, next_logits(text));

  TerminalFilter filter;
  const auto show = [&](const std::string& part) {
    console.result(console.columns() > 0 ? filter(part) : part);
  };
  if (!settings.prompt.is_chat) show(settings.prompt.text);
  const Random random = Random(settings.seed).fork("sample");
  for (Index count = 0; count < settings.tokens; ++count) {
    std::vector<float> logits = next_logits(text);
    logits.resize(vocabulary);
    text.push_back(draw_token(logits, settings.sampling, random.uniform(count)));
    note_progress();
    if (stops.contains(text.back())) break;
    show(codec->decode(text.back()));
  }
  show("\n");
}

}  // namespace

void run_sample(const Invocation& call) {
  SampleSettings settings;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  CommandLine options("sample", "Write text with a model");
  options.add_path("--model", settings.model.name,
                   "A Hugging Face folder or name, an adapter or a checkpoint");
  add_base_option(options, settings.model.base);
  options.add_path("--tokenizer", settings.model.tokenizer, "For a model that has none; or bytes");
  options.add("--prompt", settings.prompt.text, "The text to go on from (default: a new line)");
  options.add_flag("--chat", settings.prompt.is_chat,
                   "Answer the prompt, by the model's chat template");
  options.add("--system", settings.prompt.system, "A system message for that");
  options.add_count("--tokens", settings.tokens, "The most to write");
  options.add("--temperature", settings.sampling.temperature, "0 always takes the likeliest token");
  options.add("--top-k", settings.sampling.top_k, "Draw from so many likeliest tokens; 0 for all");
  options.add("--seed", settings.seed, "Of the draws");
  options.make_required("--model");
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;
  settings.reads_bytes = settings.model.tokenizer == "bytes";
  if (settings.reads_bytes) settings.model.tokenizer.clear();

  const World ranks = call.start(hardware);
  const HostGroup& world = call.world;
  world.run_and_sync_errors([&] { check(settings); });
  const ModelSource source = open_trained_model(world, settings.model).source;
  const SlowWork slow("the sampling");
  world.run_and_sync_errors([&] {
    if (world.is_root()) write_sample(settings, source, runtime_of(ranks), call.console);
  });
}

}  // namespace lockstep
