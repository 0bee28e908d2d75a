// What attention and its backward pass ask of their inputs and options.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/graph/layout.h"
#include "jit/graph/ops/rules.h"

namespace kiln {

// The backward pass has a rule for the strides of packed tensors.

// Whether the rule binds an input, or an output, that holds this value.
bool has_packed_strides(const Dataflow& graph, ValueId value, bool is_output);

// The part of the rule that a tensor breaks, in words, or an empty string. Without `symbols`, only fixed
// strides can break it.
std::string packed_stride_fault(const Layout& layout, int align, std::span<const std::int64_t> symbols = {});

// Of an attention node's inputs past v, those whose first axis has an entry for each sequence.
std::vector<AttentionOp::Input> inputs_by_sequence(const Dataflow& graph, std::span<const ValueId> inputs);

inline constexpr DType attention_dtypes[] = {DType::f16, DType::bf16, DType::e4m3};

// Past this, a head's gradients no longer fit a thread's registers.
inline constexpr std::int64_t usual_head_size = 256;

class AttentionRules : public Rules {
 public:
  using Input = AttentionOp::Input;

  AttentionRules(GraphDef& def, const char* op, List<Value> operands, const AttentionOptions& options);

  // For a backward pass.
  void add_saved(Value o, Value d_o, Value lse);

  // In the order of AttentionOp::Input.
  const std::vector<ValueId>& inputs() const { return inputs_; }
  bool has(Input input) const { return inputs_[input] != no_value; }
  const Shape& shape_of(Input input) const { return shape(inputs_[input]); }

  // That of the GEMMs. An FP8 cache under 16-bit queries does not count.
  std::optional<DType> gemm_dtype() const;
  // Checks the inputs and the options for operands of this dtype.
  AttentionOp read_op(DType dtype) const;
  // For inputs that have been checked.
  Shape output_shape() const;

  std::string name(Input input) const;

 private:
  bool has_fp8_cache() const;
  std::int64_t fixed(Input input, std::size_t axis, std::string_view what) const;
  void check_form() const;
  void check_heads(DType dtype) const;
  void check_side_input(Input input, List<DType> dtypes, bool shape_fits, std::string_view form) const;
  void check_side_inputs() const;
  void check_scales(DType dtype) const;
  void check_batch() const;
  void check_functions() const;
  AttentionOp read_options(DType dtype) const;

  const AttentionOptions& options_;
  std::vector<ValueId> inputs_;
};

}  // namespace kiln
