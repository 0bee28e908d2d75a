// The dimensions of a decoder-only transformer, as a Hugging Face config.json gives them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/dtype.h"

namespace kiln::model {

// A number from the file. Messages name its key.
struct Dimension {
  std::string_view key;
  std::int64_t value = 0;
};

// Multi-head latent attention.
struct Latent {
  std::optional<std::int64_t> q_rank;
  std::int64_t kv_rank;
  std::int64_t rope_size;
};

struct AttentionConfig {
  Dimension heads, kv_heads;
  std::int64_t qk_size = 0, v_size = 0;
  std::optional<Latent> latent;
  bool qkv_bias = false, o_bias = false;
  bool fused = false;                  // the checkpoint has one projection for q, k and v
  bool full = true;                    // some layer sees all keys
  std::optional<std::int64_t> window;  // the keys that a sliding layer sees, the query's own among them
  std::optional<double> scale;
  double softcap = 0;
  bool sinks = false;
};

struct Experts {
  std::int64_t count;
  std::int64_t per_token;
  Dimension width;
  std::optional<Dimension> shared_width;
  bool shared_gate = false;  // a projection to one number weighs the shared expert
  bool bias = false;         // of the experts and their router
};

struct MlpConfig {
  bool gated = true;
  std::string activation;  // a pointwise op, or empty if Kiln has none like it
  bool bias = false;
  std::optional<Dimension> dense_width;  // unless every layer has experts
  std::optional<Experts> experts;
};

// A part of a model that gets no plan.
struct Skipped {
  std::string name;
  std::string reason;

  bool operator==(const Skipped&) const = default;
};

// How a checkpoint's weights are quantised.
struct WeightFormat {
  enum Recipe { none, fp8_by_tensor, fp8_by_row, fp8_by_block, mxfp4, unknown };

  Recipe recipe = none;
  std::string name = {};  // such as "fp8 in blocks of 64x64"
};

struct Config {
  std::int64_t hidden = 0;
  std::int64_t vocabulary = 0;
  bool head_bias = false;
  DType dtype = DType::bf16;
  WeightFormat layer_format, expert_format;
  AttentionConfig attention;
  MlpConfig mlp;
  std::vector<Skipped> skipped;
};

// Keys that it does not need are ignored. Throws Error, with the key and the rule.
Config parse_config(std::string_view json);

}  // namespace kiln::model
