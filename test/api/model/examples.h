// The example models, and changed copies of them.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "api/model/workload.h"
#include "jit/support/file.h"

namespace kiln::model {

using Json = nlohmann::json;

// `changes` is a JSON merge patch, in which null removes a key.
inline std::string example_text(const std::string& name, const char* changes = "{}") {
  Json config = Json::parse(read_file(KILN_SOURCE_DIR "/examples/models/" + name + ".json", 1 << 20));
  config.merge_patch(Json::parse(changes));
  return config.dump();
}

inline Config example(const std::string& name, const char* changes = "{}") {
  return parse_config(example_text(name, changes));
}

inline constexpr const char* llama = "Llama-3.1-8B";
inline constexpr const char* gemma = "Gemma-2-9B";
inline constexpr const char* gpt2 = "GPT-2";
inline constexpr const char* gpt_oss = "gpt-oss-20b";
inline constexpr const char* qwen = "Qwen3-30B-A3B";
inline constexpr const char* deepseek = "DeepSeek-V3";

}  // namespace kiln::model
