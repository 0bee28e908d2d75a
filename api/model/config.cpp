// Reads a model's dimensions from the keys of its config.json.
#include "api/model/config.h"

#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "jit/graph/json_field.h"
#include "jit/support/text.h"

namespace kiln::model {
namespace {

// The language model's keys: those under "text_config" first, then the outer ones. Null counts as absent.
class Settings {
 public:
  // The spellings of one key, the usual one first.
  using Keys = std::initializer_list<std::string_view>;

  // Products of two sizes stay far within 64 bits.
  static constexpr std::int64_t max_size = 1 << 30;

  explicit Settings(std::string_view json);

  std::optional<JsonField> find(Keys keys) const;
  // A whole number from `least` to max_size.
  std::optional<Dimension> find_size(Keys keys, std::int64_t least = 1) const;
  Dimension size(Keys keys) const;
  std::int64_t size_or(Keys keys, std::int64_t otherwise, std::int64_t least = 1) const;
  std::optional<double> find_positive(Keys keys) const;
  bool flag_or(Keys keys, bool otherwise) const;

  // The "model_type", for what a family's code decides and no key says.
  std::string family() const;
  bool is_one_of(Keys types) const;

 private:
  // With the spelling that it was found under.
  std::optional<std::pair<std::string_view, JsonField>> locate(Keys keys) const;

  JsonField outer_;
  std::optional<JsonField> inner_;
};

// The member, unless it is absent or null.
std::optional<JsonField> find_given(const JsonField& object, std::string_view key) {
  std::optional<JsonField> field = object.find(key);
  return field && !field->is_null() ? field : std::nullopt;
}

Settings::Settings(std::string_view json)
    : outer_(JsonField::parse(json)), inner_(find_given(outer_, "text_config")) {}

std::optional<std::pair<std::string_view, JsonField>> Settings::locate(Keys keys) const {
  for (const JsonField* object : {inner_ ? &*inner_ : &outer_, &outer_}) {
    for (const std::string_view key : keys) {
      if (const auto field = find_given(*object, key)) return {{key, *field}};
    }
  }
  return std::nullopt;
}

std::optional<JsonField> Settings::find(Keys keys) const {
  const auto found = locate(keys);
  return found ? std::optional(found->second) : std::nullopt;
}

std::optional<Dimension> Settings::find_size(Keys keys, std::int64_t least) const {
  const auto found = locate(keys);
  if (!found) return std::nullopt;
  const auto& [key, field] = *found;
  const std::int64_t value = field.integer();
  if (value < least || value > max_size) field.refuse("{} is not from {} to {}", value, least, max_size);
  return Dimension{key, value};
}

Dimension Settings::size(Keys keys) const {
  if (const auto found = find_size(keys)) return *found;
  inner_.value_or(outer_).refuse(
      "the key \"{}\" is missing; for an architecture with other keys, record a run with KILN_RECORD",
      *keys.begin());
}

std::int64_t Settings::size_or(Keys keys, std::int64_t otherwise, std::int64_t least) const {
  const std::optional<Dimension> found = find_size(keys, least);
  return found ? found->value : otherwise;
}

std::optional<double> Settings::find_positive(Keys keys) const {
  constexpr double most = 1e9;
  const std::optional<JsonField> field = find(keys);
  if (!field) return std::nullopt;
  const double number = field->number();
  if (number < 1 / most || number > most)
    field->refuse("{} is not from {:g} to {:g}", number, 1 / most, most);
  return number;
}

bool Settings::flag_or(Keys keys, bool otherwise) const {
  const std::optional<JsonField> field = find(keys);
  return field ? field->boolean() : otherwise;
}

std::string Settings::family() const {
  const std::optional<JsonField> field = find({"model_type"});
  return field ? llvm::StringRef(field->string()).trim().lower() : "";
}

bool Settings::is_one_of(Keys types) const {
  return std::find(types.begin(), types.end(), family()) != types.end();
}

// Whether the projections have biases, where no key for one part of a layer says.
bool has_biases(const Settings& settings) {
  return settings.flag_or({"use_bias"},
                          settings.is_one_of({"gpt2", "gpt_bigcode", "gpt_neox", "phi", "starcoder2"}));
}

std::int64_t quotient(const Dimension& whole, const Dimension& parts) {
  if (whole.value % parts.value != 0) {
    fail(ErrorCode::invalid_argument, "{} is {}, which is no multiple of {}, {}", whole.key, whole.value,
         parts.key, parts.value);
  }
  return whole.value / parts.value;
}

// YaRN's correction for long contexts, which models with latent attention fold into the scale of the scores.
double yarn_gain(const Settings& settings) {
  const auto rope = settings.find({"rope_scaling", "rope_parameters"});
  const auto weight = rope ? find_given(*rope, "mscale_all_dim") : std::nullopt;
  if (!weight) return 1;
  const double factor = rope->at("factor").number();
  return factor > 1 ? std::pow(0.1 * weight->number() * std::log(factor) + 1, 2) : 1;
}

void read_heads(const Settings& settings, const Dimension& hidden, AttentionConfig& attention) {
  attention.heads = attention.kv_heads = settings.size({"num_attention_heads", "n_head"});
  if (const auto kv_rank = settings.find_size({"kv_lora_rank"})) {
    const auto q_rank = settings.find_size({"q_lora_rank"});
    attention.latent = {q_rank ? std::optional(q_rank->value) : std::nullopt, kv_rank->value,
                        settings.size({"qk_rope_head_dim"}).value};
    attention.qk_size = settings.size({"qk_nope_head_dim"}).value + attention.latent->rope_size;
    attention.v_size = settings.size({"v_head_dim"}).value;
    attention.scale = yarn_gain(settings) / std::sqrt(attention.qk_size);
    return;
  }
  if (settings.flag_or({"multi_query"}, false)) attention.kv_heads = {"multi_query", 1};
  attention.kv_heads =
      settings.find_size({"num_key_value_heads", "num_kv_heads"}).value_or(attention.kv_heads);
  quotient(attention.heads, attention.kv_heads);
  const auto head_size = settings.find_size({"head_dim"});
  attention.qk_size = attention.v_size = head_size ? head_size->value : quotient(hidden, attention.heads);
}

void read_masks(const Settings& settings, Config& config) {
  AttentionConfig& attention = config.attention;
  const auto layers = settings.find({"layer_types"});
  if (!layers) {
    const std::int64_t window = settings.size_or({"sliding_window"}, 0, 0);
    if (window == 0 || !settings.flag_or({"use_sliding_window"}, true)) return;
    attention.window = window;
    // Which layers slide is in each family's code. A spare plan does less harm than a missing one.
    attention.full = !settings.is_one_of({"mistral", "mixtral", "phi3", "starcoder2"});
    return;
  }
  std::set<std::string> types;
  for (const JsonField& layer : layers->items()) types.insert(layer.string());
  if (types.empty()) layers->refuse("the list is empty");
  attention.full = types.erase("full_attention") + types.erase("attention") != 0;
  if (types.erase("sliding_attention") != 0) attention.window = settings.size({"sliding_window"}).value;
  for (const std::string& type : types) {
    config.skipped.push_back(
        {fmt::format("layers of type {}", quote(type)), "unsupported: no op computes them"});
  }
}

void read_attention(const Settings& settings, const Dimension& hidden, Config& config) {
  AttentionConfig& attention = config.attention;
  read_heads(settings, hidden, attention);
  read_masks(settings, config);

  // These families have biases on their input projections alone.
  const bool is_qwen2 = settings.family().starts_with("qwen2");
  const bool bias = settings.flag_or({"attention_bias"}, is_qwen2 || has_biases(settings));
  attention.qkv_bias = settings.flag_or({"qkv_bias"}, bias);
  attention.o_bias = bias && !is_qwen2 && !settings.is_one_of({"glm", "glm4", "glm4_moe"});
  attention.fused = settings.is_one_of({"gpt2", "gpt_bigcode", "gpt_neox", "phi3"});

  if (const auto size = settings.find_positive({"query_pre_attn_scalar"}))
    attention.scale = 1 / std::sqrt(*size);
  if (const auto scale = settings.find_positive({"attention_multiplier"})) attention.scale = scale;
  attention.softcap = settings.find_positive({"attn_logit_softcapping"}).value_or(0);
  attention.sinks = settings.is_one_of({"gpt_oss"});
}

std::optional<Experts> read_experts(const Settings& settings) {
  const std::int64_t count = settings.size_or({"num_experts", "num_local_experts", "n_routed_experts"}, 0, 0);
  if (count == 0) return std::nullopt;
  const auto width = settings.find_size({"moe_intermediate_size"});
  Experts experts{.count = count,
                  .per_token = settings.size({"num_experts_per_tok"}).value,
                  .width = width ? *width : settings.size({"intermediate_size"}),
                  .bias = settings.is_one_of({"gpt_oss"})};
  if (experts.per_token > count) {
    fail(ErrorCode::invalid_argument, "num_experts_per_tok is {}, but there are only {} experts",
         experts.per_token, count);
  }
  const std::int64_t shared =
      settings.size_or({"n_shared_experts"}, settings.is_one_of({"llama4_text"}) ? 1 : 0, 0);
  if (shared > 0) experts.shared_width = {experts.width.key, shared * experts.width.value};
  const auto shared_width = settings.find_size({"shared_expert_intermediate_size"}, 0);
  experts.shared_gate = shared_width && shared_width->value > 0;
  if (experts.shared_gate) experts.shared_width = shared_width;
  return experts;
}

bool has_dense_layers(const Settings& settings) {
  const auto listed = settings.find({"mlp_only_layers"});
  return (listed && !listed->items().empty()) || settings.size_or({"first_k_dense_replace"}, 0, 0) > 0 ||
         settings.size_or({"decoder_sparse_step", "interleave_moe_layer_step"}, 1) > 1;
}

// The pointwise op, or nothing where Kiln has none like it. An unknown name is refused, because the shape of
// the MLP depends on it.
std::string read_activation(const Settings& settings) {
  constexpr std::pair<std::string_view, const char*> known[] = {{"silu", "silu"},
                                                                {"swish", "silu"},
                                                                {"relu", "relu"},
                                                                {"gelu", "gelu"},
                                                                {"gelu_new", "gelu_tanh"},
                                                                {"gelu_fast", "gelu_tanh"},
                                                                {"gelu_pytorch_tanh", "gelu_tanh"},
                                                                {"relu2", ""},
                                                                {"quick_gelu", ""},
                                                                {"xielu", ""}};
  const auto field = settings.find({"hidden_activation", "hidden_act", "activation_function"});
  if (!field) return settings.find({"n_embd"}) ? "gelu_tanh" : "silu";
  std::vector<std::string_view> names;
  for (const auto& [name, op] : known) names.push_back(name);
  return known[field->choice(names)].second;
}

MlpConfig read_mlp(const Settings& settings, const Dimension& hidden) {
  MlpConfig mlp{.activation = read_activation(settings),
                .bias = settings.flag_or({"mlp_bias"}, has_biases(settings)),
                .experts = read_experts(settings)};
  // No key says so, but SiLU comes with a gate, and the others without one except in Gemma.
  mlp.gated = mlp.activation == "silu" || settings.find({"hidden_activation"}) ||
              settings.family().starts_with("gemma");

  if (hidden.key == "n_embd") {
    mlp.dense_width = settings.find_size({"n_inner"}).value_or(Dimension{"4 * n_embd", 4 * hidden.value});
  } else if (!mlp.experts || has_dense_layers(settings)) {
    const auto apart = settings.find_size({"intermediate_size_mlp"});
    mlp.dense_width = apart ? *apart : settings.size({"intermediate_size"});
  }
  return mlp;
}

void read_quantization(const Settings& settings, Config& config) {
  const auto quantization = settings.find({"quantization_config"});
  if (!quantization) return;
  const std::string method = quantization->at("quant_method").string();
  if (method.empty()) quantization->refuse("quant_method is empty");
  std::string name = printable(method);
  if (const auto block = find_given(*quantization, "weight_block_size")) {
    name += " in blocks of " + join(block->integers(), "x");
  }
  constexpr std::pair<std::string_view, WeightFormat::Recipe> known[] = {
      {"fp8", WeightFormat::fp8_by_tensor},
      {"fbgemm_fp8", WeightFormat::fp8_by_row},
      {"fp8 in blocks of 128x128", WeightFormat::fp8_by_block},
      {"mxfp4", WeightFormat::mxfp4}};
  config.expert_format = {WeightFormat::unknown, name};
  for (const auto& [spelling, recipe] : known) {
    if (name == spelling) config.expert_format.recipe = recipe;
  }
  // Checkpoints in MXFP4 keep all but their experts in 16 bits.
  if (method != "mxfp4") config.layer_format = config.expert_format;
}

}  // namespace

Config parse_config(std::string_view json) {
  const Settings settings(json);
  const Dimension hidden = settings.size({"hidden_size", "n_embd"});
  Config config{.hidden = hidden.value};
  read_attention(settings, hidden, config);
  config.mlp = read_mlp(settings, hidden);
  config.vocabulary = settings.size({"vocab_size"}).value;
  read_quantization(settings, config);
  // Checkpoints in f32 are served in 16 bits too.
  const auto dtype = settings.find({"dtype", "torch_dtype"});
  if (dtype && dtype->dtype() == DType::f16) config.dtype = DType::f16;
  for (const std::string_view key : {"vision_config", "audio_config"}) {
    if (settings.find({key})) config.skipped.push_back({std::string(key), "only the language model is read"});
  }
  return config;
}

}  // namespace kiln::model
