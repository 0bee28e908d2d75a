// Reads a model's dimensions from the keys of its config.json.
#include "api/model/config.h"

#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "api/model/families.h"
#include "jit/graph/json_field.h"
#include "jit/support/text.h"

namespace kiln::model {
namespace {

// The language model's keys: those under "text_config" first, then the outer ones, then its family's
// defaults. A key that is null has no value, and no default.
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

  const Family& family() const { return family_; }

 private:
  // With the spelling that it was found under.
  std::optional<std::pair<std::string_view, JsonField>> locate(Keys keys) const;

  JsonField outer_;
  std::optional<JsonField> inner_, defaults_;
  Family family_{"", 0};
};

// The member, unless it is absent or null.
std::optional<JsonField> find_given(const JsonField& object, std::string_view key) {
  std::optional<JsonField> field = object.find(key);
  return field && !field->is_null() ? field : std::nullopt;
}

// Python writes NaN and Infinity, which JSON lacks.
std::string without_non_numbers(llvm::StringRef text) {
  std::string result;
  for (bool is_quoted = false; !text.empty();) {
    if (!is_quoted &&
        (text.consume_front("NaN") || text.consume_front("Infinity") || text.consume_front("-Infinity"))) {
      result += "null";
      continue;
    }
    if (text.front() == '"') is_quoted = !is_quoted;
    const std::size_t length = is_quoted && text.front() == '\\' ? 2 : 1;
    result += text.take_front(length);
    text = text.substr(length);
  }
  return result;
}

// Drops the lists and objects that nothing here reads. Those of labels or of layers' names take megabytes.
JsonField parse_needed(std::string_view json) {
  using Json = nlohmann::json;
  static const std::set<std::string_view> needed{
      "text_config", "vision_config",   "audio_config",        "rope_scaling",     "rope_parameters",
      "layer_types", "mlp_only_layers", "quantization_config", "weight_block_size"};
  const std::string text = without_non_numbers(json);
  if (!Json::accept(text)) return JsonField::parse(text);  // for its message
  std::string key;
  const auto keeps = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::key) key = parsed;
    const bool opens =
        event == Json::parse_event_t::object_start || event == Json::parse_event_t::array_start;
    return !opens || depth == 0 || (depth <= 3 && needed.contains(key));
  };
  Json kept = Json::parse(text, keeps);
  // The parser leaves a mark where a member was.
  const auto sweep = [](const auto& self, Json& value) -> void {
    if (value.is_discarded()) value = nullptr;
    if (!value.is_structured()) return;
    for (Json& member : value) self(self, member);
  };
  sweep(sweep, kept);
  return JsonField::parse(kept.dump());
}

Settings::Settings(std::string_view json)
    : outer_(parse_needed(json)), inner_(find_given(outer_, "text_config")) {
  if (const std::optional<JsonField> type = find({"model_type"}))
    family_ = family_of(llvm::StringRef(type->string()).trim().lower());
  defaults_ = JsonField::parse(family_.defaults);
}

std::optional<std::pair<std::string_view, JsonField>> Settings::locate(Keys keys) const {
  bool is_null = false;
  for (const JsonField* object : {inner_ ? &*inner_ : &outer_, &outer_}) {
    for (const std::string_view key : keys) {
      if (const auto field = find_given(*object, key)) return {{key, *field}};
      is_null = is_null || object->find(key);
    }
  }
  for (const std::string_view key : keys) {
    if (const auto field = defaults_ && !is_null ? defaults_->find(key) : std::nullopt)
      return {{key, *field}};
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
      "the key \"{}\" is missing; for an architecture with other keys, warm from Python with kiln.torch.warm",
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

// Whether the projections have biases, where no key for one part of a layer says.
bool has_biases(const Settings& settings) { return settings.flag_or({"use_bias"}, false); }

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
    attention.full = !settings.family().has(Family::all_slide);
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

  const bool bias = settings.flag_or({"attention_bias"}, has_biases(settings));
  attention.qkv_bias = settings.flag_or({"qkv_bias"}, bias);
  attention.o_bias = bias && !settings.family().has(Family::no_o_bias);
  attention.fused = settings.family().has(Family::fused_qkv);

  if (const auto size = settings.find_positive({"query_pre_attn_scalar"}))
    attention.scale = 1 / std::sqrt(*size);
  if (const auto scale = settings.find_positive({"attention_multiplier"})) attention.scale = scale;
  attention.softcap = settings.find_positive({"attn_logit_softcapping"}).value_or(0);
  attention.sinks = settings.family().has(Family::sinks);
}

std::optional<Experts> read_experts(const Settings& settings) {
  const std::int64_t count = settings.size_or({"num_experts", "num_local_experts", "n_routed_experts"}, 0, 0);
  if (count == 0) return std::nullopt;
  const auto width = settings.find_size({"moe_intermediate_size"});
  Experts experts{.count = count,
                  .per_token = settings.size({"num_experts_per_tok"}).value,
                  .width = width ? *width : settings.size({"intermediate_size"}),
                  .bias = settings.family().has(Family::expert_biases)};
  if (experts.per_token > count) {
    fail(ErrorCode::invalid_argument, "num_experts_per_tok is {}, but there are only {} experts",
         experts.per_token, count);
  }
  const std::int64_t shared = settings.size_or({"n_shared_experts"}, 0, 0);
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
  // Without a family, SiLU comes with a gate, and the others only under Gemma's key.
  mlp.gated = settings.family().type.empty()
                  ? mlp.activation == "silu" || settings.find({"hidden_activation"})
                  : !settings.family().has(Family::no_gate);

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
  config.head_bias = settings.family().has(Family::head_bias);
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
