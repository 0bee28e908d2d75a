// Hands a model's products and attention to the standard graph builders, with the sizes to warm.
#include "api/model/workload.h"

#include <llvm/Support/FileSystem.h>

#include <algorithm>

#include "api/model/layers.h"
#include "api/ops/attention.h"
#include "api/ops/linear.h"
#include "api/session/request.h"
#include "heuristics/rank.h"
#include "jit/graph/json_field.h"
#include "jit/support/file.h"
#include "jit/support/text.h"

namespace kiln::model {
namespace {

using ops::Form;

void set_range(Graph& graph, std::string_view symbol, std::int64_t first, std::int64_t last) {
  graph.set_dims(symbol, Request(graph, "").cover(symbol, first, last));
}

bool is_plain(const Product& product) {
  return product.groups == 0 && product.format.recipe == WeightFormat::none;
}

// What a product needs that no standard builder gives; else empty.
std::string missing_builder(const Product& product) {
  const WeightFormat::Recipe recipe = product.format.recipe;
  if (recipe == WeightFormat::unknown) return "weights in " + product.format.name;
  if (!product.gated) return "";
  if (recipe == WeightFormat::fp8_by_block && product.n % 128 != 0) return "a gate that ends inside a block";
  return is_plain(product) && product.bias ? "gated products with biases" : "";
}

std::string describe(const Product& product) {
  return fmt::format("{} ({}n={} k={}{})", product.name,
                     product.groups > 0 ? fmt::format("groups={} ", product.groups) : "", product.n,
                     product.k, product.bias ? " bias" : "");
}

class Deriver {
 public:
  Deriver(const Config& config, const Deployment& deployment)
      : config_(config),
        deployment_(deployment),
        dtype_(deployment.dtype.value_or(config.dtype)),
        tokens_(deployment.max_tokens) {}

  Workload derive() && {
    for (const Product& product : list_products(config_, deployment_)) add_product(product);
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

  void add_product(const Product& product) {
    if (const std::string missing = missing_builder(product); !missing.empty()) {
      workload_.skipped.push_back({describe(product), "unsupported: " + missing});
      return;
    }
    try {
      is_plain(product) ? add_linear(product) : add_scaled(product);
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", describe(product), error.what());
    }
  }

  void add_linear(const Product& product) {
    const Form weights = form({product.k, product.n}, {1, product.k});
    const auto at = [&](std::int64_t m) {
      return ops::Linear{.n = product.n,
                         .k = product.k,
                         .x = form({m, product.k}),
                         .w = weights,
                         .w_up = product.gated ? std::optional(weights) : std::nullopt,
                         .bias = product.bias ? std::optional(form({product.n})) : std::nullopt,
                         .y = form({m, product.n}),
                         .activation = product.activation};
    };
    add_all_rows(product.name, tokens_, at);
  }

  void add_scaled(const Product& product) {
    const std::int64_t rows = tokens_ * product.rows_per_token;
    add_all_rows(product.name, rows, [&](std::int64_t m) { return scaled_op(product, dtype_, m); });
    if (!has_fp8_rows(product)) return;
    add_all_rows("quantize", rows, [&](std::int64_t m) { return quantize_op(product, dtype_, m); });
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
  return fmt::format(
      "no engine serves it on {} ({})", gpu.name,
      join(ranking.refusals, "; ", [](auto& refusal) { return refusal.engine + ": " + refusal.reason; }));
}

}  // namespace

Workload derive_workload(const Config& config, const Deployment& deployment) {
  return Deriver(config, deployment).derive();
}

Workload load_workload(std::string path, const Deployment& deployment) {
  if (llvm::sys::fs::is_directory(path)) path += path.ends_with('/') ? "config.json" : "/config.json";
  const std::string text = read_file(path, max_json_bytes);
  try {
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
