#include "model/model_source.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "core/error.hpp"
#include "support/files.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Index parameter_count(const ModelSource& source) {
  Index count = 0;
  for (const ParamSpec& spec : source.model().params.specs()) count += spec.size();
  return count;
}

TEST(Gpt2, PresetsHaveTheirKnownSizes) {
  EXPECT_EQ(parameter_count(ModelSource("nano")), 834'304);
  EXPECT_EQ(parameter_count(ModelSource("mini")), 10'844'160);
  EXPECT_EQ(parameter_count(ModelSource("gpt2")), 124'439'808);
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

TEST(Gpt2Config, WhatIsWrittenIsReadBack) {
  const TempFolder folder;
  const Gpt2Config config{.layers = 3,
                          .heads = 5,
                          .width = 10,
                          .context = 7,
                          .vocabulary = 99,
                          .mlp_width = 13,
                          .norm_epsilon = 1e-3};
  const Gpt2ConfigFile file = read_gpt2_config(folder.write("c.json", describe_gpt2(config).text));
  EXPECT_EQ(file.config, config);
  EXPECT_FALSE(file.asks_for_dropout);
}

TEST(Gpt2Config, HasTheDefaultsOfTransformersAndKeepsOtherFields) {
  const TempFolder folder;
  const Gpt2ConfigFile file =
      read_gpt2_config(folder.write("c.json",
                                    "\xef\xbb\xbf{\"model_type\": \"gpt2\",\r\n\"n_inner\": null, "
                                    "\"n_ctx\": 3, \"dtype\": \"bfloat16\"}"));
  EXPECT_EQ(file.config, Gpt2Config{});
  EXPECT_TRUE(file.asks_for_dropout);
  EXPECT_THAT(file.text, AllOf(HasSubstr("\"n_ctx\": 3"), testing::Not(HasSubstr("bfloat16"))));
}

TEST(Gpt2Config, RefusesByNameWhatWouldChangeTheResult) {
  const std::map<std::string, std::string> fields{{"model_type", "\"llama\""},
                                                  {"activation_function", "\"gelu\""},
                                                  {"scale_attn_weights", "false"},
                                                  {"scale_attn_by_inverse_layer_idx", "true"},
                                                  {"tie_word_embeddings", "false"},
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
    EXPECT_THAT(rejection_of([&] { read_gpt2_config(path); }),
                AllOf(HasSubstr(path), HasSubstr(name)));
  }
}

/// A folder whose tensor number i, after `edit`, is full of `first + i`.
std::string write_model(const TempFolder& folder,
                        const std::function<void(std::vector<ParamSpec>&)>& edit, float first = 0) {
  const Gpt2Config config{.layers = 1, .heads = 1, .width = 2, .context = 3, .vocabulary = 4};
  folder.write(kConfigFile, describe_gpt2(config).text);
  std::vector<ParamSpec> specs = build_gpt2(config).params.specs();
  edit(specs);
  SafetensorsWriter writer(folder / kWeightsFile, specs);
  for (const ParamSpec& spec : specs) writer.append(std::vector<float>(spec.size(), first++));
  return folder.path();
}

TEST(ModelFolder, ReadsTheOriginalNamesAndPassesOverMasks) {
  const TempFolder folder;
  const ModelSource source(write_model(folder, [](std::vector<ParamSpec>& specs) {
    for (ParamSpec& spec : specs) spec.name.erase(0, spec.name.find('.') + 1);
    specs.insert(specs.end(), {{"h.0.attn.bias", {1, 1, 3, 3}},
                               {"h.0.attn.masked_bias", {}},
                               {"lm_head.weight", {4, 2}}});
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
  EXPECT_THAT(rejection([](auto&) {}, NAN),
              HasSubstr("element 0 of transformer.wte.weight is nan"));
}

}  // namespace
}  // namespace lockstep::test
