// The model types that `kiln warm --model` knows, and what their code decides that no key says.
#pragma once

#include <string_view>

namespace kiln::model {

struct Family {
  enum Trait {
    fused_qkv = 1,       // the checkpoint has one projection for q, k and v
    no_o_bias = 2,       // attention's biases are on its input projections alone
    all_slide = 4,       // with a window, no layer sees all keys
    no_gate = 8,         // in the MLP
    head_bias = 16,      // on lm_head
    sinks = 32,          // in attention
    expert_biases = 64,  // and the router's
  };

  std::string_view type;
  unsigned traits;
  std::string_view defaults = "{}";  // JSON: the values of the keys that a config may leave out

  bool has(Trait trait) const { return (traits & trait) != 0; }
};

// Throws Error (invalid_argument), with the way to warm any model, for a type that is not on the list.
const Family& family_of(std::string_view model_type);

}  // namespace kiln::model
