// The list of model types. test/python/test_model_families.py compares each with what transformers builds.
#include "api/model/families.h"

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln::model {
namespace {

using enum Family::Trait;

constexpr Family families[] = {
    {"cohere", 0},
    {"cohere2", 0, R"({"sliding_window": 4096})"},
    {"deepseek_v2", 0, R"({"n_routed_experts": 64, "moe_intermediate_size": 1407, "n_shared_experts": 2,
                           "kv_lora_rank": 512, "q_lora_rank": 1536})"},
    {"deepseek_v3", 0, R"({"n_routed_experts": 256, "moe_intermediate_size": 2048, "n_shared_experts": 1,
                           "first_k_dense_replace": 3, "kv_lora_rank": 512, "q_lora_rank": 1536})"},
    {"gemma", 0, R"({"num_key_value_heads": 16, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"})"},
    {"gemma2", 0, R"({"num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
                      "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "sliding_window": 4096})"},
    {"gemma3_text", 0, R"({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                           "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
                           "sliding_window": 4096, "vocab_size": 262208})"},
    {"glm", no_o_bias, R"({"num_key_value_heads": 2, "head_dim": 128, "attention_bias": true})"},
    {"glm4", no_o_bias, R"({"num_key_value_heads": 2, "head_dim": 128, "attention_bias": true})"},
    {"glm4_moe", no_o_bias, R"({"num_key_value_heads": 8, "n_routed_experts": 128, "n_shared_experts": 1,
                                "moe_intermediate_size": 1408, "first_k_dense_replace": 1})"},
    {"gpt2", fused_qkv | no_gate, R"({"activation_function": "gelu_new", "use_bias": true})"},
    {"gpt_bigcode", fused_qkv | no_gate,
     R"({"activation_function": "gelu_pytorch_tanh", "multi_query": true, "use_bias": true})"},
    {"gpt_neox", fused_qkv | no_gate, R"({"hidden_act": "gelu", "use_bias": true})"},
    {"gpt_oss", sinks | expert_biases, R"({"num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
                                           "sliding_window": 128, "num_local_experts": 128})"},
    {"granite", 0, R"({"attention_multiplier": 1})"},
    {"llama", 0},
    {"llama4_text", 0, R"({"num_key_value_heads": 8, "head_dim": 128, "num_local_experts": 16,
                           "intermediate_size_mlp": 16384, "n_shared_experts": 1})"},
    {"ministral", 0, R"({"num_key_value_heads": 8, "sliding_window": 4096})"},
    {"mistral", all_slide, R"({"num_key_value_heads": 8, "sliding_window": 4096})"},
    {"mixtral", all_slide, R"({"num_key_value_heads": 8, "num_local_experts": 8})"},
    {"olmo", 0},
    {"olmo2", 0},
    {"olmo3", 0, R"({"sliding_window": 4096})"},
    {"olmoe", 0, R"({"num_experts": 64})"},
    {"phi", no_gate | head_bias, R"({"hidden_act": "gelu_new", "use_bias": true})"},
    {"phi3", fused_qkv | all_slide},
    {"qwen2", no_o_bias, R"({"num_key_value_heads": 32, "qkv_bias": true, "use_sliding_window": false})"},
    {"qwen2_moe", no_o_bias, R"({"num_key_value_heads": 16, "qkv_bias": true, "use_sliding_window": false,
                                 "num_experts": 60, "moe_intermediate_size": 1408,
                                 "shared_expert_intermediate_size": 5632})"},
    {"qwen3", 0, R"({"num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": false})"},
    {"qwen3_moe", 0, R"({"num_key_value_heads": 4, "use_sliding_window": false, "num_experts": 128,
                         "moe_intermediate_size": 768})"},
    {"smollm3", 0, R"({"num_key_value_heads": 4, "use_sliding_window": false})"},
    {"starcoder2", no_gate | all_slide,
     R"({"num_key_value_heads": 2, "hidden_act": "gelu_pytorch_tanh", "use_bias": true})"},
};

}  // namespace

const Family& family_of(std::string_view model_type) {
  for (const Family& family : families) {
    if (family.type == model_type) return family;
  }
  fail(
      ErrorCode::invalid_argument,
      "the model_type {} is unknown; warm the model from Python, with kiln.torch.warm(model, gpu=...), which "
      "needs no weights. The known types are {}",
      quote(model_type), join(families, ", ", [](const Family& family) { return family.type; }));
}

}  // namespace kiln::model
