// Warming a model covers the plan keys that kiln.torch asks for. As there, ops are read off tensors.
#include <doctest/doctest.h>

#include <cmath>
#include <random>
#include <set>

#include "api/ops/attention.h"
#include "api/ops/linear.h"
#include "api/ops/recipes.h"
#include "api/session/request.h"
#include "api/session/signature.h"
#include "test/api/model/examples.h"

namespace kiln::model {
namespace {

using ops::form_of;
using ops::ScaledTensors;
using enum DType;

struct Layer {
  std::int64_t n, k;
  bool bias = false;
  const char* activation = "";
  bool gated = false;
};

const void* address() { return reinterpret_cast<const void*>(512); }
TensorView of(DType dtype, List<std::int64_t> shape) { return {address(), dtype, shape}; }

// One rank of a served model, which knows the keys that were warmed for it.
class Server {
 public:
  Server(const char* name, const Deployment& deployment, const char* changes = "{}")
      : dtype_(deployment.dtype.value_or(DType::bf16)) {
    for (const Graph& graph : derive_workload(example(name, changes), deployment).graphs) {
      const Request request(graph, "");
      std::vector<std::vector<std::int64_t>> choices;
      for (const auto& axis : request.bucketed())
        choices.push_back(graph.dims().at(request.def().symbols[axis.symbol]));
      for_each_combination(request, choices, std::vector<std::int64_t>(request.def().symbols.size()),
                           [&](Values symbols) { warmed_.insert(key_of(request, symbols)); });
    }
  }

  bool has_linear(const Layer& layer, std::int64_t tokens) const {
    std::vector views{tensor({tokens, layer.k}), tensor({layer.k, layer.n}, {1, layer.k})};
    if (layer.gated) views.push_back(tensor({layer.k, layer.n}, {1, 2 * layer.k}));
    if (layer.bias) views.push_back(tensor({layer.n}));
    views.push_back(tensor({tokens, layer.n}));
    const ops::Linear op{.n = layer.n,
                         .k = layer.k,
                         .x = form_of(views[0]),
                         .w = form_of(views[1]),
                         .w_up = layer.gated ? std::optional(form_of(views[2])) : std::nullopt,
                         .bias = layer.bias ? std::optional(form_of(views[2])) : std::nullopt,
                         .y = form_of(views.back()),
                         .activation = layer.activation};
    return is_warm(op.graph(), views);
  }

  // `describe` gives the tensors of a call of scaled_linear or grouped_linear on so many rows.
  template <class Describe>
  void check_scaled(std::int64_t rows_per_token, Describe describe) const {
    for (const std::int64_t tokens : {1, 2, 3, 17, 64, 129, 1000, 8192}) {
      const ops::ScaledCall call = ops::read_call(describe(tokens * rows_per_token));
      CHECK_MESSAGE(is_warm(call.op.graph(), call.views), tokens, " tokens, ", call.op.n, "x", call.op.k);
    }
  }

  bool has_quantize(std::int64_t rows, std::int64_t k, const std::vector<std::int64_t>& block,
                    List<std::int64_t> scales) const {
    const std::vector views{tensor({rows, k}), of(DType::e4m3, {rows, k}), of(DType::f32, scales)};
    const ops::Quantize op{k, block, form_of(views[0]), form_of(views[1]), form_of(views[2])};
    return is_warm(op.graph(), views);
  }

  // Queries are a slice of a fused projection's result.
  bool has_attention(ops::Attention op, std::int64_t batch, std::int64_t queries, std::int64_t keys) const {
    const std::int64_t row = (op.heads + 2 * op.kv_heads) * op.qk_size;
    std::vector views{tensor({batch, queries, op.heads, op.qk_size}, {queries * row, row, op.qk_size, 1}),
                      tensor({batch, keys, op.kv_heads, op.qk_size}),
                      tensor({batch, keys, op.kv_heads, op.v_size})};
    if (op.key_lengths) views.push_back(TensorView(address(), DType::i32, {batch}));
    if (op.sinks) views.push_back(tensor({op.heads}));
    views.push_back(tensor({batch, queries, op.heads, op.v_size}));
    op.q = form_of(views[0]);
    op.k = form_of(views[1]);
    op.v = form_of(views[2]);
    op.o = form_of(views.back());
    op.causal = Causal::bottom_right;
    return is_warm(op.graph(), views);
  }

  void check_steps(List<Layer> layers, List<ops::Attention> attentions, bool decodes = true) const {
    std::mt19937 random(7);
    std::uniform_real_distribution exponent(0.0, 13.0);
    std::vector<std::int64_t> counts{1, 2, 8192};
    while (counts.size() < 24) counts.push_back(std::llround(std::exp2(exponent(random))));
    for (const std::int64_t tokens : counts) {
      CAPTURE(tokens);
      for (const Layer& layer : layers) CHECK_MESSAGE(has_linear(layer, tokens), layer.n, "x", layer.k);
      for (ops::Attention op : attentions) {
        CHECK(has_attention(op, 1, tokens, tokens));
        CHECK(has_attention(op, 8192 / tokens, tokens, tokens));
        op.key_lengths = true;
        CHECK(has_attention(op, counts[random() % counts.size()], 1, tokens) == decodes);
      }
    }
  }

 private:
  TensorView tensor(List<std::int64_t> shape, List<std::int64_t> strides = {}) const {
    return {address(), dtype_, shape, strides};
  }

  Key key_of(const Request& request, Values symbols) const {
    return request.plan_key(request.bucket(symbols), gpu_, Mode::own);
  }

  bool is_warm(const Graph& graph, const std::vector<TensorView>& views) const {
    const Request request(graph, "");
    const Signature signature(request.def());
    Signature::ViewArray storage;
    return warmed_.contains(key_of(request, signature.solve(signature.arrange(views, storage))));
  }

  const DType dtype_;
  const GpuProfile gpu_ = gpu_named("h100");
  std::set<Key> warmed_;
};

TEST_CASE("Llama") {
  const Server server(llama, {});
  server.check_steps({{4096, 4096}, {1024, 4096}, {14336, 4096}, {4096, 14336}, {128256, 4096}},
                     {{32, 8, 128, 128}});
  server.check_steps({{14336, 4096, false, "silu", true}}, {});
  CHECK_FALSE(server.has_linear({14336, 4096, false, "gelu", true}, 1));
  CHECK_FALSE(server.has_linear({4096, 4096}, 8193));
  CHECK_FALSE(server.has_linear({4096, 4096, true}, 1));
  CHECK_FALSE(server.has_linear({6144, 4096}, 1));
  CHECK_FALSE(server.has_attention({32, 8, 128, 128}, 64, 8192, 8192));
}

TEST_CASE("Llama on four ranks, fused and in f16") {
  Server(llama, {.ranks = 4, .dtype = DType::f16, .fused_qkv = true})
      .check_steps({{1536, 4096}, {4096, 1024}, {3584, 4096}, {4096, 3584}, {32064, 4096}},
                   {{8, 2, 128, 128}});
}

TEST_CASE("GPT-2, whose logits are aligned only when there is one row") {
  Server(gpt2, {}).check_steps(
      {{2304, 768, true}, {768, 768, true}, {3072, 768, true, "gelu_tanh"}, {768, 3072, true}, {50257, 768}},
      {{12, 12, 64, 64}});
}

TEST_CASE("Gemma, with a window and a soft cap") {
  const ops::Attention full{.heads = 16, .kv_heads = 8, .qk_size = 256, .v_size = 256, .softcap = 50};
  ops::Attention sliding = full;
  sliding.window_left = 4095;
  Server(gemma, {}).check_steps(
      {{4096, 3584}, {2048, 3584}, {3584, 4096}, {14336, 3584, false, "gelu_tanh", true}}, {full, sliding});
}

TEST_CASE("gpt-oss, with sinks") {
  const ops::Attention full{.heads = 64, .kv_heads = 8, .qk_size = 64, .v_size = 64, .sinks = DType::bf16};
  ops::Attention sliding = full;
  sliding.window_left = 127;
  Server(gpt_oss, {}).check_steps({{4096, 2880, true}, {32, 2880, true}}, {full, sliding});
}

TEST_CASE("gpt-oss's experts in MXFP4") {
  const Server server(gpt_oss, {});
  for (const std::int64_t n : {5760, 2880}) {
    server.check_scaled(4, [&](std::int64_t m) {
      return ScaledTensors{.x = of(bf16, {m, 2880}),
                           .w = of(e2m1, {32, n, 2880}),
                           .y = of(bf16, {m, n}),
                           .w_scales = {of(e8m0, {32, n, 90})},
                           .bias = of(bf16, {32, n}),
                           .offsets = of(i32, {33})};
    });
  }
}

TEST_CASE("Qwen, with more ranks than key heads") {
  const Server server(qwen, {.ranks = 8});
  server.check_steps({{512, 2048}, {128, 2048}, {2048, 512}}, {{4, 1, 128, 128}});
  server.check_scaled(8, [](std::int64_t m) {
    return ScaledTensors{.x = of(bf16, {m, 2048}),
                         .w = of(bf16, {128, 192, 2048}),
                         .y = of(bf16, {m, 96}),
                         .offsets = of(i32, {129}),
                         .activation = "silu",
                         .gated = true};
  });
}

TEST_CASE("DeepSeek's prefill, and its layers and experts in FP8") {
  const Server server(deepseek, {.ranks = 8});
  server.check_steps({{256, 7168}, {16160, 7168}}, {{16, 16, 192, 128}}, false);
  server.check_scaled(1, [](std::int64_t m) {
    return ScaledTensors{of(e4m3, {m, 7168}),
                         of(e4m3, {576, 7168}),
                         of(bf16, {m, 576}),
                         {of(f32, {m, 56})},
                         {of(f32, {5, 56})}};
  });
  server.check_scaled(8, [](std::int64_t m) {
    return ScaledTensors{.x = of(e4m3, {m, 256}),
                         .w = of(e4m3, {256, 7168, 256}),
                         .y = of(bf16, {m, 7168}),
                         .x_scales = {of(f32, {m, 2})},
                         .w_scales = {of(f32, {256, 56, 2})},
                         .offsets = of(i32, {257})};
  });
  for (const std::int64_t m : {1, 2, 100, 65536}) CHECK(server.has_quantize(m, 256, {1, 128}, {m, 2}));
  CHECK_FALSE(server.has_quantize(2, 256, {1, 32}, {2, 8}));
}

TEST_CASE("Llama in FP8, by tensor and by row") {
  const Server by_tensor(llama, {}, R"({"quantization_config": {"quant_method": "fp8"}})");
  by_tensor.check_scaled(1, [](std::int64_t m) {
    return ScaledTensors{
        of(e4m3, {m, 4096}), of(e4m3, {1024, 4096}), of(bf16, {m, 1024}), {of(f32, {})}, {of(f32, {1})}};
  });
  CHECK(by_tensor.has_quantize(7, 4096, {0, 0}, {1, 1}));
  const Server by_row(llama, {}, R"({"quantization_config": {"quant_method": "fbgemm_fp8"}})");
  by_row.check_scaled(1, [](std::int64_t m) {
    return ScaledTensors{of(e4m3, {m, 4096}),
                         of(e4m3, {1024, 4096}),
                         of(bf16, {m, 1024}),
                         {of(f32, {m, 1})},
                         {of(f32, {1024, 1})}};
  });
  for (const std::int64_t m : {1, 7}) CHECK(by_row.has_quantize(m, 4096, {1, 0}, {m, 1}));
}

}  // namespace
}  // namespace kiln::model
