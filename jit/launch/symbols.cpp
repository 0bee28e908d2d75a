// Checks the values of symbols against a graph.
#include "jit/launch/symbols.h"

#include <algorithm>
#include <bit>

#include "jit/graph/ops/attention_rules.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// Far past any memory, and low enough that sums of offsets in bits stay within 64.
constexpr std::int64_t max_reach = std::int64_t{1} << 56;

bool is_symbolic(const Expr& expr) { return !expr.as_constant(); }

}  // namespace

std::string stride_name(std::size_t axis, std::size_t rank) {
  if (rank == 1) return "the stride";
  if (rank == 2) return axis == 0 ? "the row stride" : "the column stride";
  return fmt::format("the stride of axis {}", axis);
}

SymbolRules::SymbolRules(const GraphDef& graph) : graph_(graph), most_(graph.symbols.size(), max_reach) {
  for (int tensor = 0; tensor < std::ssize(graph.tensors); ++tensor) {
    for (const Expr& extent : graph.shape_of(tensor)) {
      for (const int symbol : extent.variables()) most_[symbol] = max_extent;
    }
  }
  for (int tensor = 0; tensor < std::ssize(graph.tensors); ++tensor) add_rules(tensor);
}

void SymbolRules::add_rules(int tensor) {
  const TensorDef& declared = graph_.tensors[tensor];
  const Shape& shape = graph_.shape_of(tensor);
  const std::int64_t align_elements = std::int64_t{declared.align} * 8 / dtype_bits(declared.dtype);
  const bool compact = declared.strides == row_major_strides(shape);

  Expr last_offset = 0;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const Expr& stride = declared.strides[axis];
    last_offset = last_offset + max(shape[axis] + -1, 0) * stride;
    // A product of symbols is aligned if it is so when they are all 1.
    const bool aligned = stride.evaluate(std::vector<std::int64_t>(most_.size(), 1)) % align_elements == 0;
    if (stride != 1 && !aligned) aligned_axes_.push_back({tensor, axis, align_elements - 1});
  }
  const Expr reach = compact ? element_count(shape) : max(element_count(shape), last_offset);
  if (reach.evaluate(most_) > max_reach) reaches_.push_back({tensor, reach});
  if (declared.is_output && !compact && is_symbolic(last_offset)) strided_outputs_.push_back(tensor);
  if (has_packed_strides(graph_, declared.value, declared.is_output) &&
      std::any_of(declared.strides.begin(), declared.strides.end(), is_symbolic)) {
    packed_tensors_.push_back(tensor);
  }
}

std::uint64_t SymbolRules::assign(List<Dim> dims, SymbolValues& symbols) const {
  const std::vector<std::string>& names = graph_.symbols;
  std::uint64_t assigned = 0;
  for (const Dim& dim : dims) {
    const int symbol = std::find(names.begin(), names.end(), dim.symbol) - names.begin();
    if (symbol == std::ssize(names)) {
      fail(ErrorCode::invalid_argument, "{}: {} is not one of its symbols{}", graph_.name, quote(dim.symbol),
           suggest(dim.symbol, {names.begin(), names.end()}));
    }
    if ((assigned >> symbol & 1) != 0) {
      fail(ErrorCode::invalid_argument, "{}: {} is given twice", graph_.name, dim.symbol);
    }
    check_range(symbol, dim.value);
    assigned |= std::uint64_t{1} << symbol;
    symbols[symbol] = dim.value;
  }
  return assigned;
}

SymbolValues SymbolRules::read(List<Dim> dims) const {
  SymbolValues symbols(graph_.symbols.size());
  const std::size_t unassigned = std::countr_one(assign(dims, symbols));
  if (unassigned < graph_.symbols.size()) {
    fail(ErrorCode::invalid_argument, "{}: the symbol {} needs a value", graph_.name,
         graph_.symbols[unassigned]);
  }
  return symbols;
}

void SymbolRules::refuse_range(int symbol, std::int64_t value) const {
  fail(ErrorCode::invalid_argument, "{}: {} is {}, but must be from 0 to {}", graph_.name,
       graph_.symbols[symbol], value, most_[symbol]);
}

bool SymbolRules::is_empty(int tensor, Values symbols) const {
  const Shape& shape = graph_.shape_of(tensor);
  return std::any_of(shape.begin(), shape.end(),
                     [&](const Expr& size) { return size.evaluate(symbols) == 0; });
}

void SymbolRules::check_layouts(Values symbols) const {
  for (const auto& [tensor, elements] : reaches_) {
    if (elements.evaluate(symbols) > max_reach && !is_empty(tensor, symbols)) {
      fail(ErrorCode::invalid_argument, "{}: at these sizes it spans more than 2^56 elements",
           graph_.tensor_names[tensor]);
    }
  }
  for (const int tensor : packed_tensors_) {
    const TensorDef& declared = graph_.tensors[tensor];
    const std::string fault = packed_stride_fault({graph_.shape_of(tensor), declared.strides, declared.dtype},
                                                  declared.align, symbols);
    if (!fault.empty()) fail(ErrorCode::invalid_argument, "{}: {}", graph_.tensor_names[tensor], fault);
  }
  for (const Axis& axis : aligned_axes_) check_alignment(axis, symbols);
  for (const int tensor : strided_outputs_) check_overlap(tensor, symbols);
}

void SymbolRules::check_alignment(const Axis& axis, Values symbols) const {
  const TensorDef& declared = graph_.tensors[axis.tensor];
  const std::int64_t stride = declared.strides[axis.axis].evaluate(symbols);
  if ((stride & axis.misaligned) == 0) return;
  if (graph_.shape_of(axis.tensor)[axis.axis].evaluate(symbols) <= 1 || is_empty(axis.tensor, symbols))
    return;
  fail(ErrorCode::invalid_argument,
       "{}: {} is {} elements, which is not a multiple of the {} bytes that the graph declares; pad the "
       "tensor, or declare a smaller \"align\"",
       graph_.tensor_names[axis.tensor], stride_name(axis.axis, declared.strides.size()), stride,
       declared.align);
}

// Each axis must step over all that the axes of smaller stride reach.
void SymbolRules::check_overlap(int tensor, Values symbols) const {
  const Shape& shape = graph_.shape_of(tensor);
  std::array<std::int64_t, max_rank> extents, strides;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    extents[axis] = shape[axis].evaluate(symbols);
    strides[axis] = graph_.tensors[tensor].strides[axis].evaluate(symbols);
    if (extents[axis] == 0) return;
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::int64_t inner = 1;
    for (std::size_t other = 0; other < shape.size(); ++other) {
      if (other != axis && strides[other] <= strides[axis]) inner += (extents[other] - 1) * strides[other];
    }
    if (extents[axis] > 1 && strides[axis] < inner) {
      fail(ErrorCode::invalid_argument,
           "{}: {} is {} elements, so its elements overlap; an output needs at least {} there",
           graph_.tensor_names[tensor], stride_name(axis, shape.size()), strides[axis], inner);
    }
  }
}

}  // namespace kiln
