// Lists a model's GEMMs and attention, and hands them to the standard ops' builders with the sizes to warm.
#include "api/model/workload.h"

#include <llvm/Support/FileSystem.h>

#include <algorithm>

#include "api/ops/attention.h"
#include "api/ops/linear.h"
#include "api/ops/recipes.h"
#include "api/session/request.h"
#include "heuristics/rank.h"
#include "jit/graph/json_field.h"
#include "jit/graph/ops/scaling.h"
#include "jit/support/fail.h"
#include "jit/support/file.h"
#include "jit/support/math.h"
#include "jit/support/text.h"

namespace kiln::model {
namespace {

constexpr std::size_t max_config_bytes = 16 << 20;

std::int64_t shard(const Dimension& whole, std::int64_t ranks) {
  if (whole.value % ranks != 0) {
    fail(ErrorCode::invalid_argument, "--tp {} does not divide {}, which is {}", ranks, whole.key,
         whole.value);
  }
  return whole.value / ranks;
}

class GemmLister {
 public:
  GemmLister(const Config& config, const Deployment& deployment)
      : config_(config),
        hidden_(config.hidden),
        ranks_(deployment.ranks),
        heads_(heads_of_rank(config.attention, ranks_)),
        fused_(deployment.fused_qkv || config.attention.fused) {}

  std::vector<Gemm> list() && {
    const AttentionConfig& attention = config_.attention;
    attention.latent ? add_latent(*attention.latent) : add_qkv();
    add_row_parallel(in_layer("o_proj", hidden_, heads_.query * attention.v_size, attention.o_bias));

    const MlpConfig& mlp = config_.mlp;
    if (mlp.dense_width) add_mlp(in_layer("", shard(*mlp.dense_width, ranks_), hidden_, mlp.bias));
    if (mlp.experts) add_experts(*mlp.experts);
    gemms_.push_back({"lm_head", ceil_div(config_.vocabulary, ranks_), hidden_, config_.head_bias});
    return std::move(gemms_);
  }

 private:
  Gemm in_layer(std::string name, std::int64_t n, std::int64_t k, bool bias = false) const {
    return {.name = std::move(name), .n = n, .k = k, .bias = bias, .format = config_.layer_format};
  }

  void add(std::string name, std::int64_t n, std::int64_t k, bool bias = false) {
    gemms_.push_back(in_layer(std::move(name), n, k, bias));
  }

  // The ranks' results are summed, so at most one of them adds the bias.
  void add_row_parallel(Gemm gemm) {
    gemms_.push_back(gemm);
    if (ranks_ > 1 && std::exchange(gemm.bias, false)) gemms_.push_back(gemm);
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

  // `up` is the GEMM into the block, and its name starts those of the block's GEMMs.
  void add_mlp(const Gemm& up) {
    const auto named = [&](const char* name) {
      Gemm gemm = up;
      gemm.name += name;
      return gemm;
    };
    const bool gated = config_.mlp.gated;
    if (gated && up.groups == 0) gemms_.insert(gemms_.end(), {named("gate_proj"), named("up_proj")});
    // Experts stack the two, and some models put more than an activation between them.
    if (gated && up.groups > 0) gemms_.emplace_back(named("stacked_proj")).n *= 2;

    Gemm& activated = gemms_.emplace_back(named(gated ? "gate_up_proj" : "up_proj"));
    activated.gated = gated;
    activated.activation = config_.mlp.activation;

    Gemm down = named("down_proj");
    std::swap(down.n, down.k);
    add_row_parallel(down);
  }

  void add_experts(const Experts& experts) {
    gemms_.push_back({"router", experts.count, hidden_, experts.bias});
    add_mlp({.name = "experts.",
             .n = shard(experts.width, ranks_),
             .k = hidden_,
             .bias = experts.bias,
             .groups = experts.count,
             .rows_per_token = experts.per_token,
             .format = config_.expert_format});
    if (experts.shared_width) add_mlp(in_layer("shared.", shard(*experts.shared_width, ranks_), hidden_));
    if (experts.shared_gate) gemms_.push_back({"shared.router", 1, hidden_});
  }

  const Config& config_;
  const std::int64_t hidden_;
  const std::int64_t ranks_;
  const Heads heads_;
  const bool fused_;
  std::vector<Gemm> gemms_;
};

using Extents = std::vector<std::int64_t>;
using enum WeightFormat::Recipe;

TensorView tensor(DType dtype, const Extents& shape) { return {nullptr, dtype, shape}; }

// 0 is the whole axis.
Extents block_of_rows(const Gemm& gemm) {
  const WeightFormat::Recipe recipe = gemm.format.recipe;
  return {recipe == fp8_by_tensor ? 0 : 1, recipe == fp8_by_block ? 128 : 0};
}

Extents block_of_weights(const Gemm& gemm) {
  if (gemm.format.recipe == mxfp4) return {1, 32};
  return gemm.format.recipe == fp8_by_block ? Extents{128, 128} : block_of_rows(gemm);
}

TensorView scales(DType dtype, const Extents& data, const Extents& block) {
  return tensor(dtype, scale_shape(data, block));
}

// Whether the rows are quantised before the GEMM.
bool has_fp8_rows(const Gemm& gemm) { return gemm.format.recipe != none && gemm.format.recipe != mxfp4; }

// `dtype` is that of the activations.
ops::ScaledLinear scaled_op(const Gemm& gemm, DType dtype, std::int64_t rows) {
  const bool is_fp8 = has_fp8_rows(gemm), is_fp4 = gemm.format.recipe == mxfp4;
  Extents weights{gemm.gated ? 2 * gemm.n : gemm.n, gemm.k};
  if (gemm.groups > 0) weights.insert(weights.begin(), gemm.groups);
  const DType row_dtype = is_fp8 ? DType::e4m3 : dtype;

  ops::ScaledTensors tensors{.x = tensor(row_dtype, {rows, gemm.k}),
                             .w = tensor(is_fp4 ? DType::e2m1 : row_dtype, weights),
                             .y = tensor(dtype, {rows, gemm.n}),
                             .activation = gemm.activation,
                             .gated = gemm.gated};
  if (is_fp8) tensors.x_scales = {scales(DType::f32, {rows, gemm.k}, block_of_rows(gemm))};
  if (is_fp8 || is_fp4)
    tensors.w_scales = {scales(is_fp4 ? DType::e8m0 : DType::f32, weights, block_of_weights(gemm))};
  if (gemm.bias) tensors.bias = tensor(dtype, {weights.begin(), weights.end() - 1});
  if (gemm.groups > 0) tensors.offsets = tensor(DType::i32, {gemm.groups + 1});
  return ops::read_call(tensors).op;
}

ops::Quantize quantize_op(const Gemm& gemm, DType dtype, std::int64_t rows) {
  const Extents shape{rows, gemm.k}, block = block_of_rows(gemm);
  return {gemm.k, block, ops::form_of(tensor(dtype, shape)), ops::form_of(tensor(DType::e4m3, shape)),
          ops::form_of(scales(DType::f32, shape, block))};
}

using ops::Form;

void set_range(Graph& graph, std::string_view symbol, std::int64_t first, std::int64_t last) {
  graph.set_dims(symbol, Request(graph, "").cover(symbol, first, last));
}

bool is_plain(const Gemm& gemm) { return gemm.groups == 0 && gemm.format.recipe == WeightFormat::none; }

// What a GEMM needs that no standard builder gives; else empty.
std::string missing_builder(const Gemm& gemm) {
  const WeightFormat::Recipe recipe = gemm.format.recipe;
  if (recipe == WeightFormat::unknown) return "weights in " + gemm.format.name;
  if (!gemm.gated) return "";
  if (recipe == WeightFormat::fp8_by_block && gemm.n % 128 != 0) return "a gate that ends inside a block";
  return is_plain(gemm) && gemm.bias ? "gated GEMMs with biases" : "";
}

std::string describe(const Gemm& gemm) {
  return fmt::format("{} ({}n={} k={}{})", gemm.name,
                     gemm.groups > 0 ? fmt::format("groups={} ", gemm.groups) : "", gemm.n, gemm.k,
                     gemm.bias ? " bias" : "");
}

class WorkloadBuilder {
 public:
  WorkloadBuilder(const Config& config, const Deployment& deployment)
      : config_(config),
        deployment_(deployment),
        dtype_(deployment.dtype.value_or(config.dtype)),
        tokens_(deployment.max_tokens) {}

  Workload derive() && {
    for (const Gemm& gemm : list_gemms(config_, deployment_)) add_gemm(gemm);
    const AttentionConfig& attention = config_.attention;
    if (attention.full) add_attention("", -1);
    if (attention.window) add_attention("sliding_", *attention.window - 1);
    workload_.skipped.insert(workload_.skipped.end(), config_.skipped.begin(), config_.skipped.end());
    return std::move(workload_);
  }

 private:
  // As kiln.torch sees a tensor with an allocation of its own.
  Form form(List<std::int64_t> shape, List<std::int64_t> strides = {}) const {
    return ops::form_of(TensorView(nullptr, dtype_, shape, strides));
  }

  void add(Graph graph, const std::string& name) {
    const Key problem = Request(graph, "").problem_key();
    for (std::size_t index = 0; index < problems_.size(); ++index) {
      GraphDef& known = GraphAccess::def(workload_.graphs[index]);
      if (problems_[index] != problem || known.dims != graph.dims()) continue;
      if (("+" + known.name + "+").find("+" + name + "+") == std::string::npos) known.name += "+" + name;
      return;
    }
    GraphAccess::def(graph).name = name;
    workload_.graphs.push_back(std::move(graph));
    problems_.push_back(problem);
  }

  void add_gemm(const Gemm& gemm) {
    if (const std::string missing = missing_builder(gemm); !missing.empty()) {
      workload_.skipped.push_back({describe(gemm), "unsupported: " + missing});
      return;
    }
    try {
      is_plain(gemm) ? add_linear(gemm) : add_scaled(gemm);
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", describe(gemm), error.what());
    }
  }

  void add_linear(const Gemm& gemm) {
    const Form weights = form({gemm.k, gemm.n}, {1, gemm.k});
    const auto at = [&](std::int64_t m) {
      return ops::Linear{.n = gemm.n,
                         .k = gemm.k,
                         .x = form({m, gemm.k}),
                         .w = weights,
                         .w_up = gemm.gated ? std::optional(weights) : std::nullopt,
                         .bias = gemm.bias ? std::optional(form({gemm.n})) : std::nullopt,
                         .y = form({m, gemm.n}),
                         .activation = gemm.activation};
    };
    add_all_rows(gemm.name, tokens_, at);
  }

  void add_scaled(const Gemm& gemm) {
    const std::int64_t rows = tokens_ * gemm.rows_per_token;
    add_all_rows(gemm.name, rows, [&](std::int64_t m) { return scaled_op(gemm, dtype_, m); });
    if (!has_fp8_rows(gemm)) return;
    add_all_rows("quantize", rows, [&](std::int64_t m) { return quantize_op(gemm, dtype_, m); });
  }

  // `at` gives the standard op for a number of rows.
  template <class OpAt>
  void add_all_rows(const std::string& name, std::int64_t rows, OpAt at) {
    const auto add_rows = [&](std::int64_t first, std::int64_t last) {
      Graph graph = at(first).graph();
      set_range(graph, "m", first, last);
      add(std::move(graph), name);
    };
    if (rows == 1 || at(1) == at(2)) return add_rows(1, rows);
    // A single row is aligned however long it is, so it is a problem of its own.
    add_rows(1, 1);
    add_rows(2, rows);
  }

  void add_attention(const std::string& kind, std::int64_t window_left) {
    const AttentionConfig& attention = config_.attention;
    const Heads heads = heads_of_rank(attention, deployment_.ranks);
    // kiln.torch copies a tensor of heads that lies in any other way.
    const Form rows{dtype_, 3};
    ops::Attention op{.heads = heads.query,
                      .kv_heads = heads.key,
                      .qk_size = attention.qk_size,
                      .v_size = attention.v_size,
                      .q = rows,
                      .k = rows,
                      .v = rows,
                      .o = rows,
                      .sinks = attention.sinks ? std::optional(dtype_) : std::nullopt,
                      .causal = Causal::bottom_right,
                      .window_left = window_left,
                      .scale = attention.scale,
                      .softcap = attention.softcap};
    try {
      add_prefill(op.graph(), kind + "prefill");
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_graph) throw;
      workload_.skipped.push_back({kind + "attention", error.what()});
      return;
    }
    if (attention.latent) {
      workload_.skipped.push_back({kind + "decode", "unsupported: attention over latent vectors"});
      return;
    }
    op.key_lengths = true;
    add_decode(op.graph(), kind + "decode");
  }

  // A graph's sizes are taken in every combination, so each bucket of lengths has a graph of its own.
  void add_prefill(Graph graph, const std::string& name) {
    std::int64_t shortest = 1;
    for (const std::int64_t longest : Request(graph, "").cover("queries", 1, tokens_)) {
      set_range(graph, "batch", 1, tokens_ / shortest);
      set_range(graph, "queries", shortest, longest);
      set_range(graph, "keys", shortest, longest);
      add(graph, name);
      shortest = longest + 1;
    }
  }

  void add_decode(Graph graph, const std::string& name) {
    set_range(graph, "batch", 1, tokens_);
    set_range(graph, "queries", 1, 1);
    set_range(graph, "keys", 1, tokens_);
    add(std::move(graph), name);
  }

  const Config& config_;
  const Deployment& deployment_;
  const DType dtype_;
  const std::int64_t tokens_;
  Workload workload_;
  std::vector<Key> problems_;  // of each graph
};

// Why no engine serves the graph; else empty.
std::string refusal_of(const Graph& graph, const GpuProfile& gpu, Mode mode) {
  const Request request(graph, "");
  const Ranking ranking = rank_plans(partition(request.problem()), gpu, request.ranges(0), mode);
  if (!ranking.plans.empty()) return "";
  return fmt::format("no engine serves it on {} ({})", gpu.name, ranking.joined_refusals());
}

}  // namespace

Heads heads_of_rank(const AttentionConfig& attention, std::int64_t ranks) {
  const bool copies_keys = ranks % attention.kv_heads.value == 0;
  return {shard(attention.heads, ranks), copies_keys ? 1 : shard(attention.kv_heads, ranks)};
}

std::vector<Gemm> list_gemms(const Config& config, const Deployment& deployment) {
  return GemmLister(config, deployment).list();
}

Workload derive_workload(const Config& config, const Deployment& deployment) {
  return WorkloadBuilder(config, deployment).derive();
}

Workload load_workload(std::string path, const Deployment& deployment) {
  if (llvm::sys::fs::is_directory(path)) path += path.ends_with('/') ? "config.json" : "/config.json";
  const std::string text = read_file(path, max_config_bytes);
  try {
    if (text.size() > max_config_bytes)
      fail(ErrorCode::invalid_argument, "the file is over the limit of {} MiB", max_config_bytes >> 20);
    return derive_workload(parse_config(text), deployment);
  } catch (const Error& error) {
    fail(ErrorCode::invalid_argument, "{}: {}", printable(path), error.what());
  }
}

void skip_unserved(Workload& workload, const GpuProfile& gpu, Mode mode) {
  std::vector<Graph> served;
  std::vector<Skipped>& skipped = workload.skipped;
  for (Graph& graph : workload.graphs) {
    const Skipped part{graph.name(), refusal_of(graph, gpu, mode)};
    if (part.reason.empty()) {
      served.push_back(std::move(graph));
    } else if (std::find(skipped.begin(), skipped.end(), part) == skipped.end()) {
      skipped.push_back(part);
    }
  }
  workload.graphs = std::move(served);
}

}  // namespace kiln::model
