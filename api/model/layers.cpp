// The GEMMs that one rank of a model runs, and the calls of kiln.torch that they become.
#include "api/model/layers.h"
#include "api/ops/recipes.h"
#include "jit/graph/ops/scaling.h"
#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln::model {
namespace {

std::int64_t share(const Dimension& whole, std::int64_t ranks) {
  if (whole.value % ranks != 0) {
    fail(ErrorCode::invalid_argument, "--tp {} does not divide {}, which is {}", ranks, whole.key,
         whole.value);
  }
  return whole.value / ranks;
}

class Lister {
 public:
  Lister(const Config& config, const Deployment& deployment)
      : config_(config),
        hidden_(config.hidden),
        ranks_(deployment.ranks),
        heads_(heads_of_rank(config.attention, ranks_)),
        fused_(deployment.fused_qkv || config.attention.fused) {}

  std::vector<Product> list() && {
    const AttentionConfig& attention = config_.attention;
    attention.latent ? add_latent(*attention.latent) : add_qkv();
    add_summed(in_layer("o_proj", hidden_, heads_.query * attention.v_size, attention.o_bias));

    const MlpConfig& mlp = config_.mlp;
    if (mlp.dense_width) add_mlp(in_layer("", share(*mlp.dense_width, ranks_), hidden_, mlp.bias));
    if (mlp.experts) add_experts(*mlp.experts);
    products_.push_back({"lm_head", ceil_div(config_.vocabulary, ranks_), hidden_});
    return std::move(products_);
  }

 private:
  Product in_layer(std::string name, std::int64_t n, std::int64_t k, bool bias = false) const {
    return {.name = std::move(name), .n = n, .k = k, .bias = bias, .format = config_.layer_format};
  }

  void add(std::string name, std::int64_t n, std::int64_t k, bool bias = false) {
    products_.push_back(in_layer(std::move(name), n, k, bias));
  }

  // The ranks' results are summed, so at most one of them adds the bias.
  void add_summed(Product product) {
    products_.push_back(product);
    if (ranks_ > 1 && std::exchange(product.bias, false)) products_.push_back(product);
  }

  void add_qkv() {
    const AttentionConfig& attention = config_.attention;
    const std::int64_t queries = heads_.query * attention.qk_size;
    const std::int64_t keys = heads_.key * attention.qk_size;
    if (fused_) return add("qkv_proj", queries + 2 * keys, hidden_, attention.qkv_bias);
    add("q_proj", queries, hidden_, attention.qkv_bias);
    add("k_proj", keys, hidden_, attention.qkv_bias);
    add("v_proj", keys, hidden_, attention.qkv_bias);
  }

  // Every rank computes the whole of the low-rank vectors.
  void add_latent(const Latent& latent) {
    const AttentionConfig& attention = config_.attention;
    const std::int64_t compressed = latent.kv_rank + latent.rope_size;
    if (latent.q_rank && fused_) {
      add("qkv_a_proj", *latent.q_rank + compressed, hidden_, attention.qkv_bias);
    } else {
      if (latent.q_rank) add("q_a_proj", *latent.q_rank, hidden_, attention.qkv_bias);
      add("kv_a_proj", compressed, hidden_, attention.qkv_bias);
    }
    add(latent.q_rank ? "q_b_proj" : "q_proj", heads_.query * attention.qk_size,
        latent.q_rank.value_or(hidden_));
    add("kv_b_proj", heads_.query * (attention.qk_size - latent.rope_size + attention.v_size),
        latent.kv_rank);
  }

  // `wide` is the product into the block, and its name starts those of the block's products.
  void add_mlp(const Product& wide) {
    const auto named = [&](const char* name) {
      Product product = wide;
      product.name += name;
      return product;
    };
    const bool gated = config_.mlp.gated;
    if (gated && wide.groups == 0) products_.insert(products_.end(), {named("gate_proj"), named("up_proj")});
    // Experts stack the two, and some models put more than an activation between them.
    if (gated && wide.groups > 0) products_.emplace_back(named("stacked_proj")).n *= 2;

    Product& activated = products_.emplace_back(named(gated ? "gate_up_proj" : "up_proj"));
    activated.gated = gated;
    activated.activation = config_.mlp.activation;

    Product down = named("down_proj");
    std::swap(down.n, down.k);
    add_summed(down);
  }

  void add_experts(const Experts& experts) {
    products_.push_back({"router", experts.count, hidden_, experts.bias});
    add_mlp({.name = "experts.",
             .n = share(experts.width, ranks_),
             .k = hidden_,
             .bias = experts.bias,
             .groups = experts.count,
             .rows_per_token = experts.per_token,
             .format = config_.expert_format});
    if (experts.shared_width) add_mlp(in_layer("shared.", share(*experts.shared_width, ranks_), hidden_));
    if (experts.shared_gate) products_.push_back({"shared.router", 1, hidden_});
  }

  const Config& config_;
  const std::int64_t hidden_;
  const std::int64_t ranks_;
  const Heads heads_;
  const bool fused_;
  std::vector<Product> products_;
};

}  // namespace

Heads heads_of_rank(const AttentionConfig& attention, std::int64_t ranks) {
  const bool copies_keys = ranks % attention.kv_heads.value == 0;
  return {share(attention.heads, ranks), copies_keys ? 1 : share(attention.kv_heads, ranks)};
}

std::vector<Product> list_products(const Config& config, const Deployment& deployment) {
  return Lister(config, deployment).list();
}

namespace {

using Extents = std::vector<std::int64_t>;
using enum WeightFormat::Recipe;

TensorView tensor(DType dtype, const Extents& shape) { return {nullptr, dtype, shape}; }

// 0 is the whole axis.
Extents block_of_rows(const Product& product) {
  const WeightFormat::Recipe recipe = product.format.recipe;
  return {recipe == fp8_by_tensor ? 0 : 1, recipe == fp8_by_block ? 128 : 0};
}

Extents block_of_weights(const Product& product) {
  if (product.format.recipe == mxfp4) return {1, 32};
  return product.format.recipe == fp8_by_block ? Extents{128, 128} : block_of_rows(product);
}

TensorView scales(DType dtype, const Extents& data, const Extents& block) {
  return tensor(dtype, scale_shape(data, block));
}

}  // namespace

bool has_fp8_rows(const Product& product) {
  return product.format.recipe != none && product.format.recipe != mxfp4;
}

ops::ScaledLinear scaled_op(const Product& product, DType dtype, std::int64_t rows) {
  const bool is_fp8 = has_fp8_rows(product), is_fp4 = product.format.recipe == mxfp4;
  Extents weights{product.gated ? 2 * product.n : product.n, product.k};
  if (product.groups > 0) weights.insert(weights.begin(), product.groups);
  const DType row_dtype = is_fp8 ? DType::e4m3 : dtype;

  ops::ScaledTensors tensors{.x = tensor(row_dtype, {rows, product.k}),
                             .w = tensor(is_fp4 ? DType::e2m1 : row_dtype, weights),
                             .y = tensor(dtype, {rows, product.n}),
                             .activation = product.activation,
                             .gated = product.gated};
  if (is_fp8) tensors.x_scales = {scales(DType::f32, {rows, product.k}, block_of_rows(product))};
  if (is_fp8 || is_fp4)
    tensors.w_scales = {scales(is_fp4 ? DType::e8m0 : DType::f32, weights, block_of_weights(product))};
  if (product.bias) tensors.bias = tensor(dtype, {weights.begin(), weights.end() - 1});
  if (product.groups > 0) tensors.offsets = tensor(DType::i32, {product.groups + 1});
  return ops::read_call(tensors).op;
}

ops::Quantize quantize_op(const Product& product, DType dtype, std::int64_t rows) {
  const Extents shape{rows, product.k}, block = block_of_rows(product);
  return {product.k, block, ops::form_of(tensor(dtype, shape)), ops::form_of(tensor(DType::e4m3, shape)),
          ops::form_of(scales(DType::f32, shape, block))};
}

}  // namespace kiln::model
