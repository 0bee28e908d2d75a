// What is read from a config.json, and the GEMMs that follow from it.
#include "jit/support/format.h"
#include "test/api/model/examples.h"
#include "test/support/rejection.h"

namespace kiln::model {
namespace {

std::string gemms(const Config& config, const Deployment& deployment = {}) {
  return join(list_gemms(config, deployment), ", ", [](const Gemm& gemm) {
    return fmt::format("{} {}{}x{}{}{}", gemm.name,
                       gemm.groups > 0 ? fmt::format("{}/{} ", gemm.rows_per_token, gemm.groups) : "", gemm.n,
                       gemm.k, gemm.bias ? "+b" : "", gemm.activation.empty() ? "" : " " + gemm.activation);
  });
}

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

std::string graphs(const Config& config) {
  return join(derive_workload(config, {.max_tokens = 16}).graphs, "",
              [](const Graph& graph) { return graph.to_json(); });
}

std::string skipped(const Config& config, const Deployment& deployment = {.max_tokens = 1}) {
  return join(derive_workload(config, deployment).skipped, "\n",
              [](const Skipped& part) { return part.name + ": " + part.reason; });
}

TEST_CASE("a dense model is divided among ranks, and key heads are copied where they run out") {
  CHECK(gemms(example(llama)) ==
        "q_proj 4096x4096, k_proj 1024x4096, v_proj 1024x4096, o_proj 4096x4096, gate_proj 14336x4096, "
        "up_proj 14336x4096, gate_up_proj 14336x4096 silu, down_proj 4096x14336, lm_head 128256x4096");
  CHECK(gemms(example(llama), {.ranks = 16, .fused_qkv = true}) ==
        "qkv_proj 512x4096, o_proj 4096x256, gate_proj 896x4096, up_proj 896x4096, "
        "gate_up_proj 896x4096 silu, down_proj 4096x896, lm_head 8016x4096");
  CHECK(has(gemms(example(gemma)), "o_proj 3584x4096, gate_proj 14336x3584"));
}

TEST_CASE("a GEMM that ranks sum comes with its bias and without") {
  CHECK(gemms(example(gpt2), {.ranks = 2}) ==
        "qkv_proj 1152x768+b, o_proj 768x384+b, o_proj 768x384, up_proj 1536x768+b gelu_tanh, "
        "down_proj 768x1536+b, down_proj 768x1536, lm_head 25129x768");
}

TEST_CASE("experts, shared experts and the dense layers among them") {
  CHECK(
      gemms(example(gpt_oss)) ==
      "q_proj 4096x2880+b, k_proj 512x2880+b, v_proj 512x2880+b, o_proj 2880x4096+b, router 32x2880+b, "
      "experts.stacked_proj 4/32 5760x2880+b, "
      "experts.gate_up_proj 4/32 2880x2880+b silu, experts.down_proj 4/32 2880x2880+b, lm_head 201088x2880");
  CHECK_FALSE(has(gemms(example(qwen)), "6144"));
  for (const char* change :
       {R"({"mlp_only_layers": [0]})", R"({"decoder_sparse_step": 2})", R"({"num_experts": 0})"})
    CHECK(has(gemms(example(qwen, change)), "down_proj 2048x6144"));
  const std::string older = gemms(example(
      qwen,
      R"({"model_type": "qwen2_moe", "attention_bias": null, "shared_expert_intermediate_size": 5632})"));
  CHECK(has(older, "v_proj 512x2048+b, o_proj 2048x4096, "));
  CHECK(has(older, "shared.down_proj 2048x5632, shared.router 1x2048"));
}

TEST_CASE("latent attention") {
  CHECK(gemms(example(deepseek), {.ranks = 8}) ==
        "q_a_proj 1536x7168, kv_a_proj 576x7168, q_b_proj 3072x1536, kv_b_proj 4096x512, o_proj 7168x2048, "
        "gate_proj 2304x7168, up_proj 2304x7168, gate_up_proj 2304x7168 silu, down_proj 7168x2304, "
        "router 256x7168, experts.stacked_proj 8/256 512x7168, "
        "experts.gate_up_proj 8/256 256x7168 silu, experts.down_proj 8/256 7168x256, "
        "shared.gate_proj 256x7168, shared.up_proj 256x7168, shared.gate_up_proj 256x7168 silu, "
        "shared.down_proj 7168x256, lm_head 16160x7168");
  CHECK(gemms(example(deepseek), {.fused_qkv = true}).starts_with("qkv_a_proj 2112x7168, q_b_proj"));
  Json no_rank = Json::parse(example_text(deepseek));
  no_rank["q_lora_rank"] = nullptr;
  CHECK(gemms(parse_config(no_rank.dump())).starts_with("kv_a_proj 576x7168, q_proj 24576x7168"));
  const Config stretched = example(deepseek, R"({"rope_scaling": {"factor": 40, "mscale_all_dim": 1.0}})");
  CHECK(stretched.attention.scale.value() == doctest::Approx(0.135234));
}

TEST_CASE("which layers slide") {
  const auto masks = [](const char* changes) {
    const AttentionConfig attention = example(llama, changes).attention;
    return fmt::format("{} {}", attention.full, attention.window.value_or(0));
  };
  CHECK(masks("{}") == "true 0");
  CHECK(masks(R"({"sliding_window": 64})") == "true 64");
  CHECK(masks(R"({"sliding_window": 64, "model_type": "mistral"})") == "false 64");
  CHECK(masks(R"({"sliding_window": 64, "use_sliding_window": false})") == "true 0");
  CHECK(masks(R"({"sliding_window": 64, "layer_types": ["full_attention"]})") == "true 0");
  CHECK(masks(R"({"sliding_window": 64, "layer_types": ["sliding_attention"]})") == "false 64");
}

TEST_CASE("other spellings of a config give the same graphs") {
  const std::string text = example_text(gemma);
  const std::string expected = graphs(parse_config(text));
  CHECK(graphs(parse_config(R"({"hidden_size": 1152, "text_config": )" + text + "}")) == expected);
  CHECK(graphs(parse_config("\xEF\xBB\xBF" + text + "\r\n")) == expected);
  CHECK(graphs(example(gemma, R"({"hidden_size": 3584.0, "model_type": null, "torch_dtype": "float32"})")) ==
        expected);
  CHECK(has(graphs(example(gemma, R"({"torch_dtype": "float16"})")), "\"f16\""));
  for (const char* change : {R"({"torch_dtype": "torch.float16"})", R"({"dtype": "half"})",
                             R"({"dtype": "bfloat16", "text_config": {"torch_dtype": "float16"}})"})
    CHECK(example(gemma, change).dtype == DType::f16);
  CHECK(parse_config(R"({"hidden_size": 1152, "text_config": )" + example_text(gpt2) + "}").hidden == 768);
}

TEST_CASE("what has no builder is reported, with its sizes") {
  for (const char* name : {llama, qwen, gpt_oss}) CHECK(skipped(example(name)).empty());
  CHECK(skipped(example(llama, R"({"mlp_bias": true})")) ==
        "gate_up_proj (n=14336 k=4096 bias): unsupported: gated GEMMs with biases");
  CHECK(skipped(example(deepseek)) == "decode: unsupported: attention over latent vectors");
  CHECK(has(skipped(example(deepseek), {.ranks = 32, .max_tokens = 1}),
            "experts.gate_up_proj (groups=256 n=64 k=7168): unsupported: a gate that ends inside a block"));
  const std::string quantised =
      skipped(example(deepseek, R"({"quantization_config": {"weight_block_size": [64, 64]}})"));
  CHECK(has(quantised, "o_proj (n=7168 k=16384): unsupported: weights in fp8 in blocks of 64x64"));
  CHECK_FALSE(has(quantised, "lm_head"));
  CHECK(has(skipped(example(llama, R"({"head_dim": 384})")), "attention: sdpa: the head size"));
  CHECK(has(skipped(example(llama), {.dtype = DType::f32}), "attention: sdpa"));
  CHECK(has(skipped(example(llama, R"({"layer_types": ["mamba"]})")), "layers of type \"mamba\""));
  CHECK(has(skipped(example(llama, R"({"vision_config": {}})")), "vision_config"));
}

TEST_CASE("a graph that no engine serves is skipped once") {
  Workload workload = derive_workload(example(llama), {.max_tokens = 64});
  const Workload whole = workload;
  skip_unserved(workload, gpu_named("h100"), Mode::own);
  CHECK(workload.skipped == whole.skipped);

  GpuProfile cramped = gpu_named("h100");
  cramped.block_shared_bytes = 1024;
  skip_unserved(workload, cramped, Mode::own);
  CHECK(workload.graphs.size() < whole.graphs.size());
  CHECK(std::count_if(workload.skipped.begin(), workload.skipped.end(),
                      [](const Skipped& part) { return part.name == "prefill"; }) == 1);
}

TEST_CASE("a bad config is refused by the name of its key") {
  for (const char* key : {"hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"}) {
    check_rejects(ErrorCode::invalid_graph, fmt::format("the key \"{}\" is missing", key), [&] {
      example(llama, Json{{key, nullptr}}.dump().c_str());
    });
  }
  const std::pair<const char*, const char*> faults[] = {
      {R"({"hidden_size": "4096"})", "hidden_size: expected a whole number"},
      {R"({"hidden_size": 4096.5})", "hidden_size: expected a whole number"},
      {R"({"num_attention_heads": 0})", "num_attention_heads: 0 is not from 1 to"},
      {R"({"vocab_size": 1e12})", "vocab_size: 1000000000000 is not from 1 to"},
      {R"({"attention_bias": 1})", "attention_bias: expected true or false"},
      {R"({"attn_logit_softcapping": -1})", "attn_logit_softcapping: -1 is not from"},
      {R"({"hidden_act": "SiLU"})", "hidden_act: \"SiLU\" is unknown"},
      {R"({"torch_dtype": "fp16"})", "torch_dtype: \"fp16\" is not a dtype"},
      {R"({"text_config": []})", "text_config: expected an object"},
      {R"({"layer_types": ["sliding_attention"]})", "\"sliding_window\" is missing"},
      {R"({"num_local_experts": 8})", "\"num_experts_per_tok\" is missing"},
      {R"({"kv_lora_rank": 512})", "\"qk_rope_head_dim\" is missing"},
      {R"({"quantization_config": {}})", "quantization_config: the key \"quant_method\" is missing"},
      {R"({"head_dim": 1073741824})", "q_proj (n=34359738368 k=4096): "}};
  for (const auto& fault : faults)
    check_rejects(ErrorCode::invalid_graph, fault.second, [&] { graphs(example(llama, fault.first)); });
}

TEST_CASE("sizes that do not divide are refused") {
  const auto check = [](const char* changes, int ranks, const char* message) {
    check_rejects(ErrorCode::invalid_argument, message, [&] { gemms(example(llama, changes), {ranks}); });
  };
  check(R"({"num_key_value_heads": 5})", 1,
        "num_attention_heads is 32, which is no multiple of num_key_value_heads");
  check(R"({"hidden_size": 4100})", 1, "hidden_size is 4100, which is no multiple of num_attention_heads");
  check("{}", 3, "--tp 3 does not divide num_attention_heads, which is 32");
  check(R"({"num_attention_heads": 24, "head_dim": 64})", 3, "--tp 3 does not divide num_key_value_heads");
  check(R"({"intermediate_size": 14335})", 2, "--tp 2 does not divide intermediate_size");
}

TEST_CASE("a type that is not on the list is unknown, whatever its keys are") {
  check_rejects(ErrorCode::invalid_argument, "\"qwen3_next\" is unknown; warm the model from Python",
                [] { example(qwen, R"({"model_type": "qwen3_next"})"); });
}

TEST_CASE("what no key needs may be Python's Infinity, or megabytes of labels") {
  std::string extras =
      R"({"limit": [-Infinity, Infinity], "note": "a \"NaN\"", "odd": NaN, "id2label": {"0": "")";
  for (int label = 1; label < 150000; ++label) extras += fmt::format(R"(, "{0}": "label {0}")", label);
  CHECK(gemms(parse_config(extras + "}, " + example_text(llama).substr(1))) == gemms(example(llama)));
}

}  // namespace
}  // namespace kiln::model
