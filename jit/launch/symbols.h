// The values of a graph's symbols, and the rules that they must keep.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/launch/formula.h"

namespace kiln {

// One value for each symbol of a graph, on the stack.
class SymbolValues {
 public:
  explicit SymbolValues(std::size_t count) : count_(count) {
    for (std::size_t symbol = 0; symbol < count; ++symbol) values_[symbol] = 0;
  }
  explicit SymbolValues(Values values) : count_(values.size()) {
    for (std::size_t symbol = 0; symbol < count_; ++symbol) values_[symbol] = values[symbol];
  }

  std::int64_t& operator[](std::size_t symbol) { return values_[symbol]; }
  operator Values() const { return {values_.data(), count_}; }

 private:
  std::array<std::int64_t, max_symbols> values_;
  std::size_t count_;
};

// Every check throws Error (invalid_argument), and allocates nothing when it passes.
class SymbolRules {
 public:
  // The graph must outlive it.
  explicit SymbolRules(const GraphDef& graph);

  // Sets the symbols that `dims` names, each within its range. Returns them, a bit for each.
  std::uint64_t assign(List<Dim> dims, SymbolValues& symbols) const;
  // As assign(), where `dims` must name every symbol.
  SymbolValues read(List<Dim> dims) const;

  void check_range(int symbol, std::int64_t value) const {
    if (value < 0 || value > most_[symbol]) refuse_range(symbol, value);
  }
  // For values within range: no offset overflows, strides keep their alignment, and no two elements of an
  // output share an address.
  void check_layouts(Values symbols) const;

  bool is_empty(int tensor, Values symbols) const;

 private:
  struct Reach {
    int tensor;
    Expr elements;
  };
  struct Axis {
    int tensor;
    int axis;
    std::int64_t misaligned;  // the bits that its stride must not have
  };

  void add_rules(int tensor);
  [[noreturn]] void refuse_range(int symbol, std::int64_t value) const;
  void check_alignment(const Axis& axis, Values symbols) const;
  void check_overlap(int tensor, Values symbols) const;

  const GraphDef& graph_;
  std::vector<std::int64_t> most_;
  // Each lists only what some values could break.
  std::vector<Reach> reaches_;
  std::vector<Axis> aligned_axes_;
  std::vector<int> strided_outputs_;
  std::vector<int> packed_tensors_;
};

// "the row stride", or "the stride of axis 2".
std::string stride_name(std::size_t axis, std::size_t rank);

}  // namespace kiln
