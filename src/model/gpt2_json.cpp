#include "model/gpt2_json.hpp"

#include <algorithm>
#include <cfloat>
#include <utility>

#include "core/error.hpp"
#include "io/json.hpp"
#include "io/mapped_file.hpp"

namespace lockstep {
namespace {

// Far above any real model, and low enough that no product of them overflows.
constexpr Index kLargestExtent = Index{1} << 24;
constexpr Index kMostLayers = Index{1} << 12;

class Fields {
 public:
  Fields(const Json& json, std::string file) : json_(json), file_(std::move(file)) {}

  /// `transformers` lets a general `alias` override GPT-2's own name for a field.
  Index extent(const char* name, const char* alias, Index fallback,
               Index most = kLargestExtent) const {
    if (json_.contains(alias)) name = alias;
    const Json value = json_.value(name, Json(fallback));
    require(value.is_number_integer() && value >= 1 && value <= most,
            "{}: {} must be a whole number from 1 to {}, not {}", file_, name, most, value.dump());
    return value.get<Index>();
  }

  double number(const char* name, double fallback, double least) const {
    const Json value = json_.value(name, Json(fallback));
    require(value.is_number() && value >= least && value <= FLT_MAX,
            "{}: {} must be a finite number, at least {:.2g}, not {}", file_, name, least,
            value.dump());
    return value.get<double>();
  }

  void require_one_of(const char* name, const std::vector<Json>& supported) const {
    const Json value = json_.value(name, supported.front());
    require(std::ranges::find(supported, value) != supported.end(),
            "{}: {} is {}, and only {} is supported", file_, name, value.dump(),
            supported.front().dump());
  }

 private:
  const Json& json_;
  std::string file_;
};

std::string export_text(Json json) {
  json["architectures"] = {"GPT2LMHeadModel"};
  json["dtype"] = json["torch_dtype"] = "float32";  // For transformers 5 and 4.
  return to_text(json, 2);
}

}  // namespace

Gpt2ConfigFile read_gpt2_config(const std::filesystem::path& path) {
  const Json json = parse_json_object(MappedFile(path).bytes(), path);
  const Fields fields(json, path.string());
  require(json.contains("model_type"), "{} has no model_type; GPT-2's is \"gpt2\"", path.string());
  fields.require_one_of("model_type", {"gpt2"});
  fields.require_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  fields.require_one_of("scale_attn_weights", {true});
  fields.require_one_of("scale_attn_by_inverse_layer_idx", {false});
  fields.require_one_of("add_cross_attention", {false});
  fields.require_one_of("tie_word_embeddings", {true});
  fields.require_one_of("pruned_heads", {Json::object()});

  Gpt2Config config;
  config.layers = fields.extent("n_layer", "num_hidden_layers", config.layers, kMostLayers);
  config.heads = fields.extent("n_head", "num_attention_heads", config.heads);
  config.width = fields.extent("n_embd", "hidden_size", config.width);
  config.context = fields.extent("n_positions", "max_position_embeddings", config.context);
  config.vocabulary = fields.extent("vocab_size", "vocab_size", config.vocabulary);
  const bool has_inner = !json.value("n_inner", Json()).is_null();
  config.mlp_width = has_inner ? fields.extent("n_inner", "n_inner", 0) : 4 * config.width;
  config.norm_epsilon = fields.number("layer_norm_epsilon", config.norm_epsilon, FLT_MIN);
  config.init_deviation = fields.number("initializer_range", config.init_deviation, 0);
  require(config.width % config.heads == 0, "{}: n_embd {} is not a multiple of n_head {}",
          path.string(), config.width, config.heads);

  const double dropout = fields.number("attn_pdrop", 0.1, 0) + fields.number("embd_pdrop", 0.1, 0) +
                         fields.number("resid_pdrop", 0.1, 0);
  return {config, dropout > 0, export_text(json)};
}

Gpt2ConfigFile describe_gpt2(const Gpt2Config& config) {
  const Json end_of_text = config.vocabulary == Gpt2Config{}.vocabulary ? Json(50256) : Json();
  return {config, false,
          export_text({{"model_type", "gpt2"},
                       {"n_layer", config.layers},
                       {"n_head", config.heads},
                       {"n_embd", config.width},
                       {"n_inner", config.mlp_width},
                       {"n_positions", config.context},
                       {"vocab_size", config.vocabulary},
                       {"activation_function", "gelu_new"},
                       {"layer_norm_epsilon", config.norm_epsilon},
                       {"initializer_range", config.init_deviation},
                       {"tie_word_embeddings", true},
                       {"attn_pdrop", 0.0},
                       {"embd_pdrop", 0.0},
                       {"resid_pdrop", 0.0},
                       {"bos_token_id", end_of_text},
                       {"eos_token_id", end_of_text}})};
}

}  // namespace lockstep
