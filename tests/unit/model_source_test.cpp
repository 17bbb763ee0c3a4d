#include "model/hf/model_source.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "core/error.hpp"
#include "io/json.hpp"
#include "support/files.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(Gpt2, PresetsHaveTheirKnownSizes) {
  EXPECT_EQ(ModelSource("nano").parameter_count(), 834'304);
  EXPECT_EQ(ModelSource("mini").parameter_count(), 10'844'160);
  EXPECT_EQ(ModelSource("gpt2").parameter_count(), 124'439'808);
}

TEST(Gpt2, StartsAsGpt2Does) {
  const ModelSource source("nano");
  const std::vector<ParamSpec>& specs = source.model().params.specs();
  for (ParamId id = 0; id < std::ssize(specs); ++id) {
    const std::string& name = specs[id].name;
    const std::vector<float> values = source.values_of(id, Random(0));
    EXPECT_EQ(specs[id].decay, specs[id].shape.size() == 2) << name;
    if (specs[id].shape.size() == 1) {
      EXPECT_THAT(values, testing::Each(name.ends_with("bias") ? 0 : 1)) << name;
    } else {
      const double deviation = norm_of({values.begin(), values.end()}) / std::sqrt(values.size());
      const double expected = name.ends_with("c_proj.weight") ? 0.02 / std::sqrt(8) : 0.02;
      EXPECT_NEAR(deviation / expected, 1, 0.04) << name;
    }
  }
}

TEST(ModelConfig, WhatIsWrittenIsReadBack) {
  const TempFolder folder;
  const ModelConfig config{.layers = 3,
                           .heads = 5,
                           .width = 10,
                           .context = 7,
                           .vocabulary = 99,
                           .mlp_width = 13,
                           .norm_epsilon = 1e-3};
  const ConfigFile file = read_config(folder.write("c.json", describe_gpt2(config).text));
  EXPECT_EQ(file.config, config);
  EXPECT_EQ(file.dropout, DropoutRates{});
}

TEST(ModelConfig, HasTheDefaultsOfTransformersAndKeepsOtherFields) {
  const TempFolder folder;
  const ConfigFile file =
      read_config(folder.write("c.json",
                               "\xef\xbb\xbf{\"model_type\": \"gpt2\",\r\n\"n_inner\": null, "
                               "\"n_ctx\": 3, \"dtype\": \"bfloat16\"}"));
  EXPECT_EQ(file.config, ModelConfig{});
  EXPECT_EQ(file.dropout, (DropoutRates{0.1F, 0.1F, 0.1F}));
  EXPECT_THAT(file.text, AllOf(HasSubstr("\"n_ctx\": 3"), testing::Not(HasSubstr("bfloat16"))));
}

TEST(ModelConfig, RefusesByNameWhatWouldChangeTheResult) {
  const std::map<std::string, std::string> fields{{"model_type", "\"gemma\""},
                                                  {"activation_function", "\"gelu\""},
                                                  {"scale_attn_weights", "false"},
                                                  {"scale_attn_by_inverse_layer_idx", "true"},
                                                  {"tie_word_embeddings", "0"},
                                                  {"quantization_config", "{}"},
                                                  {"add_cross_attention", "true"},
                                                  {"n_head", "7"},
                                                  {"n_layer", "0"},
                                                  {"n_embd", "\"768\""},
                                                  {"n_inner", "1.5"},
                                                  {"hidden_size", "-4"},
                                                  {"vocab_size", "18446744073709551615"},
                                                  {"layer_norm_epsilon", "0"}};
  for (const auto& [name, value] : fields) {
    const TempFolder folder;
    const std::string path =
        folder.write("c.json", fmt::format(R"({{"model_type": "gpt2", "{}": {}}})", name, value));
    EXPECT_THAT(rejection_of([&] { read_config(path); }), AllOf(HasSubstr(path), HasSubstr(name)));
  }
}

ConfigFile llama_with(const std::string& fields, const char* type = "llama") {
  const TempFolder folder;
  return read_config(
      folder.write("c.json", fmt::format(R"({{"model_type": "{}", {}}})", type, fields)));
}

TEST(LlamaConfig, GivesTheKnownSizesOfRealModels) {
  const auto count = [](const ConfigFile& file) {
    const LanguageModel model = build_model(file.config);
    Index total = 0;
    for (const ParamSpec& spec : model.params.specs()) total += spec.size();
    return total;
  };
  EXPECT_EQ(count(llama_with(R"("num_key_value_heads": null, "pad_token_id": -1)")),
            6'738'415'616);  // Llama 2 7B
  EXPECT_EQ(count(llama_with(
                R"("num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256,
      "eos_token_id": [1, 2])")),
            8'030'261'248);  // Llama 3 8B
  EXPECT_EQ(
      count(llama_with(R"("hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14,
      "num_key_value_heads": 2, "num_hidden_layers": 24, "tie_word_embeddings": true, "max_window_layers": 21,
      "sliding_window": 32768, "use_sliding_window": false)",
                       "qwen2")),
      494'032'768);  // Qwen2.5 0.5B
  EXPECT_EQ(count(llama_with(R"("sliding_window": null)", "mistral")),
            7'241'732'096);  // Mistral 7B
  EXPECT_EQ(
      count(llama_with(R"("hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
      "num_key_value_heads": 8, "num_hidden_layers": 28, "tie_word_embeddings": true)",
                       "qwen3")),
      596'049'920);  // Qwen3 0.6B
}

TEST(LlamaConfig, R13ReadsRopeInEitherFormAndWritesBoth) {
  const Rope rope{.theta = 77, .scaling = Rope::Scaling::linear, .factor = 3};
  for (const char* fields :
       {R"("rope_theta": 77, "rope_scaling": {"type": "linear", "factor": 3})",
        R"("rope_parameters": {"rope_type": "linear", "factor": 3, "rope_theta": 77})"}) {
    const ConfigFile file = llama_with(fields);
    EXPECT_EQ(file.config.rope, rope);
    const Json written = Json::parse(file.text);
    EXPECT_EQ(written["rope_theta"], 77);
    EXPECT_EQ(written["rope_scaling"], Json::parse(R"({"rope_type": "linear", "factor": 3})"));
    EXPECT_EQ(written["rope_parameters"],
              Json::parse(R"({"rope_type": "linear", "factor": 3, "rope_theta": 77})"));
    const TempFolder folder;
    EXPECT_EQ(read_config(folder.write("c.json", file.text)).config, file.config);
  }
}

TEST(LlamaConfig, RefusesByNameWhatWouldChangeTheResult) {
  const std::map<std::string, std::string> cases{
      {R"("hidden_act": "gelu")", "hidden_act"},
      {R"("rope_scaling": {"type": "dynamic", "factor": 4})", "rope_scaling: type is \"dynamic\""},
      {R"("rope_scaling": {"type": "yarn", "factor": 4, "finetuned": true})", "finetuned"},
      {R"("rope_scaling": {"type": "linear"})", "factor"},
      {R"("rope_scaling": {"type": "linear", "factor": 2, "beta_fast": 1})", "beta_fast"},
      {R"("rope_scaling": 2)", "rope_scaling"},
      {R"("rope_theta": 5, "rope_parameters": {"rope_theta": 6})", "rope_theta"},
      {R"("rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {})", "disagree"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("rope_interleaved": true)", "rope_interleaved"},
      {R"("use_sliding_window": true, "sliding_window": 0)", "sliding_window"},
      {R"("use_sliding_window": true, "layer_types": ["full_attention"])", "1 entries, for 32"},
      {R"("use_sliding_window": true, "layer_types": ["linear_attention"])", "layer_types"},
      {R"("layer_types": ["sliding_attention"])", "layer_types"},
      {R"("auto_map": {"AutoModel": "own.Model"})", "auto_map"},
      {R"("is_causal": false)", "is_causal"},
      {R"("num_key_value_heads": 5)", "num_key_value_heads"},
      {R"("head_dim": 7)", "head_dim"},
      {R"("pad_token_id": 151936)", "pad_token_id"},
      {R"("num_hidden_layers": 4097)", "from 1 to 4096"},
      {R"("hidden_size": 16777216)", "the limit is 1.1e+12"}};
  for (const auto& [fields, cause] : cases)
    EXPECT_THAT(rejection_of([&] { llama_with(fields, "qwen2"); }),
                AllOf(HasSubstr("c.json"), HasSubstr(cause)));
}

TEST(ModelFolder, NamesWhatIsWrongWithShardsAndPickles) {
  const TempFolder folder;
  std::filesystem::copy(fixture("parity/llama/start"), folder.path());
  const auto rejection = [&] { return rejection_of([&] { ModelSource(folder.path()).name(); }); };
  EXPECT_EQ(rejection(), "(accepted)");
  Json index = Json::parse(read_file(folder / kWeightsIndex));
  const std::string shard = index["weight_map"]["model.norm.weight"];
  index["weight_map"]["a"] = shard;
  folder.write(kWeightsIndex, index.dump());
  EXPECT_THAT(rejection(), HasSubstr(shard + " has no tensor a"));
  std::filesystem::remove(folder / shard);
  EXPECT_THAT(rejection(), HasSubstr(shard + ": No such file"));
  std::filesystem::create_symlink("blob", folder / shard);
  EXPECT_THAT(rejection(), HasSubstr("a link to a file that does not exist"));
  folder.write(kWeightsIndex, R"({"weight_map": {"a": "../b"}})");
  EXPECT_THAT(rejection(), HasSubstr("in the same folder"));
  std::filesystem::rename(folder / kWeightsIndex, folder / "pytorch_model.bin");
  EXPECT_THAT(rejection(), HasSubstr("PyTorch pickle"));
  folder.write(kConfigFile, "\xff\xfe{");
  EXPECT_THAT(rejection(), HasSubstr("config.json is UTF-16"));
}

/// A folder whose tensor number i, after `edit`, is full of `first + i`.
std::string write_model(const TempFolder& folder,
                        const std::function<void(std::vector<ParamSpec>&)>& edit, float first = 0) {
  const ModelConfig config{.layers = 1, .heads = 1, .width = 2, .context = 3, .vocabulary = 4};
  folder.write(kConfigFile, describe_gpt2(config).text);
  std::vector<ParamSpec> specs = build_model(config).params.specs();
  edit(specs);
  std::vector<TensorHeading> headings;
  std::vector<float> values;
  for (const ParamSpec& spec : specs) {
    headings.push_back({spec.name, DType::fp32, spec.shape});
    values.resize(values.size() + spec.size(), first++);
  }
  folder.write(kWeightsFile, safetensors_header(headings) +
                                 std::string(reinterpret_cast<const char*>(values.data()),
                                             values.size() * sizeof(float)));
  return folder.path();
}

TEST(ModelFolder, ReadsTheOriginalNamesAndPassesOverMasks) {
  const TempFolder folder;
  const ModelSource source(write_model(folder, [](std::vector<ParamSpec>& specs) {
    for (ParamSpec& spec : specs) spec.name.erase(0, spec.name.find('.') + 1);
    specs.insert(specs.end(), {{"h.0.attn.bias", {1, 1, 3, 3}}, {"h.0.attn.masked_bias", {}}});
  }));
  for (ParamId id = 0; id < std::ssize(source.model().params.specs()); ++id) {
    EXPECT_THAT(source.values_of(id, Random(0)), testing::Each(id));
  }
}

TEST(ModelFolder, RefusesTensorsThatDoNotFitTheConfig) {
  const auto rejection = [](const std::function<void(std::vector<ParamSpec>&)>& edit,
                            float first = 0) {
    const TempFolder folder;
    return rejection_of(
        [&] { ModelSource(write_model(folder, edit, first)).values_of(0, Random(0)); });
  };
  EXPECT_THAT(rejection([](auto& specs) { specs.pop_back(); }),
              HasSubstr("no tensor transformer.ln_f.bias"));
  EXPECT_THAT(rejection([](auto& specs) { specs[0].shape = {2, 4}; }),
              HasSubstr("wte.weight has shape [2, 4]"));
  EXPECT_THAT(rejection([](auto& specs) { specs.push_back({"h.1.ln_1.bias", {2}}); }),
              HasSubstr("holds h.1.ln_1.bias"));
  EXPECT_THAT(rejection([](auto& specs) { specs.push_back({"lm_head.weight", {4, 2}}); }),
              HasSubstr("set tie_word_embeddings to false"));
  EXPECT_THAT(rejection([](auto&) {}, NAN),
              HasSubstr("element 0 of transformer.wte.weight is nan"));
}

}  // namespace
}  // namespace lockstep::test
