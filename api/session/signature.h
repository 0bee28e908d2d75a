// Checks a call's tensors against a graph's declarations.
#pragma once

#include <span>
#include <vector>

#include "jit/launch/symbols.h"
#include "kiln/plan.h"

namespace kiln {

// Every check throws Error (invalid_argument), and allocates nothing when it passes.
class Signature {
 public:
  // In binding order.
  using Views = std::span<const TensorView* const>;
  using ViewArray = std::array<const TensorView*, max_tensors>;

  // The graph must outlive it.
  explicit Signature(const GraphDef& graph);

  const SymbolRules& rules() const { return rules_; }

  // Lines the tensors up in `storage`.
  Views arrange(List<TensorView> tensors, ViewArray& storage) const;
  Views arrange(List<NamedView> tensors, ViewArray& storage) const;

  // Reads the symbols off the views, and checks their dtypes, shapes and strides.
  SymbolValues solve(Views views) const;

  // Checks their number and alignment, and that only empty tensors have none.
  void check_addresses(std::span<const void* const> addresses, Values symbols) const {
    if (addresses.size() != misaligned_.size()) refuse_count(addresses.size());
    for (std::size_t tensor = 0; tensor < addresses.size(); ++tensor) {
      const auto address = reinterpret_cast<std::uintptr_t>(addresses[tensor]);
      if (address == 0 || (address & misaligned_[tensor]) != 0) check_odd_address(tensor, address, symbols);
    }
  }

  // An output has the address of the input that it aliases, and of no other tensor.
  void check_aliases(std::span<const void* const> addresses, Values symbols) const;

 private:
  // Where a symbol's value can be read.
  struct Source {
    int symbol;
    int tensor;
    int axis;
  };

  // What the graph declares, copied to lie side by side: a call that fits reads nothing else.
  struct Type {
    DType dtype;
    int rank;
  };
  struct Axis {
    int tensor;
    int axis;
    Formula extent;
    Formula stride;
  };

  [[noreturn]] void refuse_count(std::size_t count) const;
  void check_odd_address(int tensor, std::uintptr_t address, Values symbols) const;
  [[noreturn]] void refuse_type(int tensor, const TensorView& view) const;
  void check_layout(int tensor, const TensorView& view, Values symbols) const;
  std::string spell(const Expr& size, Values symbols) const;

  const GraphDef& graph_;
  SymbolRules rules_;
  std::vector<Type> types_;
  std::vector<Axis> axes_;
  std::vector<std::uintptr_t> misaligned_;  // for each tensor, the bits that its address must not have
  std::vector<Source> extent_sources_;      // the first of each symbol
  std::vector<Source> stride_sources_;      // all, for the symbols that no extent gives; the first last
};

}  // namespace kiln
