// Evaluates attention and its backward pass, from the op's lengths, offsets and page table.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "jit/reference/arrays.h"
#include "jit/reference/device/sequence.cuh"
#include "jit/reference/score_program.h"

namespace kiln::reference {

// A view of one attention node. It reads the instance's inputs anew on each call.
class AttentionSequences {
 public:
  AttentionSequences(const Instance& instance, const Node& node) : instance_(instance), node_(node) {}

  // The tensor that an input of the op is read from, or -1 if it is absent or computed.
  int tensor(AttentionOp::Input input) const;
  // Empty if the input is absent.
  Extents shape(AttentionOp::Input input) const;
  bool has(AttentionOp::Input input) const { return node_.inputs[input] != no_value; }

  // Throws Error (invalid_argument) unless all that has a batch agrees on it.
  int batch() const;

  // Each sequence with all the keys that it has room for. Only the offsets are read. Throws Error
  // (invalid_argument) if they are not valid.
  std::vector<Sequence> at_capacity() const;
  // Reads and checks the lengths and the starts too.
  std::vector<Sequence> in_use() const;
  // The pages of each of these sequences, in order, from before any padding. Reads and checks the page table.
  std::vector<std::vector<int>> pages(std::span<const Sequence> sequences) const;

 private:
  std::vector<double> numbers(AttentionOp::Input input) const;
  // The entry of each sequence, which is from 0 to its `most`.
  std::vector<int> counts(AttentionOp::Input input, std::span<const Sequence> sequences,
                          int Sequence::*most) const;
  std::vector<double> offsets(AttentionOp::Input input, std::int64_t tokens) const;
  const std::string& name(AttentionOp::Input input) const {
    return instance_.graph.tensor_names[tensor(input)];
  }

  const Instance& instance_;
  const Node& node_;
};

struct AttentionInputs {
  AttentionSequences sequences;
  // As in the op's node, up to the functions. Computed operands have been rounded.
  std::vector<Tensor> tensors;
  LoadedScoreProgram functions;
};

// In both, `outputs` stand as in the op's node.

// Gives each row's largest probability, in place of the last output. `p_dtype` is the dtype in which a kernel
// multiplies the probabilities by V.
Tensor compute_attention(Processor& processor, const AttentionOp& op, DType p_dtype,
                         const AttentionInputs& inputs, std::span<const Array> outputs);

// The bias's gradient, if there is one, is [batch, heads, queries, keys].
void compute_gradients(Processor& processor, const AttentionOp& op, const AttentionInputs& inputs,
                       std::span<const Array> outputs);

}  // namespace kiln::reference
