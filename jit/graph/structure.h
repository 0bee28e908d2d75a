// Ranks the parts of a graph by their place in it, whatever their names and the order they were written in.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "jit/graph/graph_def.h"

namespace kiln {

bool is_commutative(const Op& op);

// Colour refinement: each value's hash takes in those of its operands, of its readers and of the inputs that
// share its symbols. Parts that still tie stay in the order written, which at worst costs a cache miss.
class Structure {
 public:
  using Rank = std::pair<int, std::uint64_t>;  // the longest path from an input, then the hash

  explicit Structure(const GraphDef& graph);

  // Whether an output depends on it.
  bool is_live(ValueId value) const { return value != no_value && live_[value]; }
  Rank value_rank(ValueId value) const { return {depths_[value], colours_[value]}; }
  Rank output_rank(int tensor) const;

  // The node's op, less the attributes that only its dead results depend on.
  Op live_op(const Node& node) const;

 private:
  void find_live_nodes();
  std::uint64_t tensor_colour(int tensor) const;
  void spread_forward();
  void spread_backward();
  void spread_through_symbols();

  const GraphDef& graph_;
  std::vector<bool> live_;
  std::vector<const Node*> nodes_;  // the live ones, in order
  std::vector<int> depths_;
  std::vector<std::uint64_t> colours_;
};

}  // namespace kiln
