// Works out an attention op's sequences from its lengths, offsets and page table.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"
#include "reference/sequence.cuh"

namespace kiln::reference {

// A view of one attention node at concrete sizes.
class AttentionSequences {
 public:
  // `symbols` gives the value of each symbol.
  AttentionSequences(const GraphDef& graph, const Node& node, std::span<const std::int64_t> symbols);

  // The tensor that an input of the op is read from, or -1 if it is absent or computed.
  int tensor(AttentionOp::Input input) const;
  // Empty if the input is absent.
  Extents shape(AttentionOp::Input input) const;
  bool has(AttentionOp::Input input) const { return node_.inputs[input] != no_value; }

  // Throws Error (invalid_argument) unless all that has a batch agrees on it.
  int batch() const;

  // Each sequence with all the keys that it has room for. `inputs` is in binding order, and only the offsets
  // are read. Throws Error (invalid_argument) if they are not valid.
  std::vector<Sequence> at_capacity(Processor& processor, std::span<const Tensor> inputs) const;
  // Reads and checks the lengths too.
  std::vector<Sequence> in_use(Processor& processor, std::span<const Tensor> inputs) const;
  // The pages that each of these sequences uses, in order. Reads and checks the page table.
  std::vector<std::vector<int>> pages(Processor& processor, std::span<const Tensor> inputs,
                                      std::span<const Sequence> sequences) const;

 private:
  std::vector<double> offsets(Processor& processor, std::span<const Tensor> inputs, AttentionOp::Input input,
                              std::int64_t tokens) const;
  const std::string& name(AttentionOp::Input input) const { return graph_.tensor_names[tensor(input)]; }

  const GraphDef& graph_;
  const Node& node_;
  std::span<const std::int64_t> symbols_;
};

}  // namespace kiln::reference
