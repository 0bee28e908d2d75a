// The rules that hold for many ops.
#include "jit/graph/ops/rules.h"

#include <algorithm>
#include <array>
#include <set>

#include "jit/graph/layout.h"
#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/scores.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

bool contains(List<DType> dtypes, DType dtype) {
  return std::find(dtypes.begin(), dtypes.end(), dtype) != dtypes.end();
}

std::set<DType> source_dtypes(const GraphDef& graph, List<ValueId> values) {
  std::set<DType> dtypes;
  std::vector<bool> seen(graph.values.size());
  std::vector<ValueId> pending(values.begin(), values.end());
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (seen[id]) continue;
    seen[id] = true;
    if (const TensorDef* tensor = input_of(graph, id)) {
      dtypes.insert(tensor->dtype);
      continue;
    }
    const Node& node = *producer_of(graph, id);
    const unsigned side_inputs = definition_of(node.op).side_inputs;
    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      if ((side_inputs >> position & 1) == 0) pending.push_back(node.inputs[position]);
    }
  }
  return dtypes;
}

}  // namespace

std::optional<DType> Rules::stored_dtype(ValueId value) const {
  if (const TensorDef* tensor = viewed(value)) return tensor->dtype;
  if (made_by<DequantizeOp>(graph_, value)) return stored_dtype(producer_of(graph_, value)->inputs[0]);
  if (is_result<QuantizeOp>(graph_, value, QuantizeOp::data)) return quantized_dtype(graph_, value);
  return std::nullopt;
}

std::string Rules::show(const Shape& sizes) const {
  return "[" + join(sizes, ", ", [&](const Expr& size) { return show(size); }) + "]";
}

std::string Rules::describe(ValueId value) const {
  const int input = graph_.values[value].input;
  return (input < 0 ? "a computed" : quote(graph_.tensor_names[input])) + " " + show(shape(value));
}

void Rules::check_name(std::string_view name) const {
  if (name.empty() || name.size() > max_name_bytes) {
    refuse("a name has 1 to {} bytes, but this one has {}", max_name_bytes, name.size());
  }
  if (!is_utf8(name) || name.find('\0') != std::string_view::npos) refuse("a name is UTF-8 text with no NUL");
}

void Rules::check_dtype(std::string_view what, DType dtype, List<DType> allowed) const {
  if (contains(allowed, dtype)) return;
  refuse("{} is {}; supported: {}", what, dtype_name(dtype), join(allowed, ", ", dtype_name));
}

std::vector<Expr> Rules::read_sizes(std::string_view field, List<Size> sizes, std::int64_t most,
                                    const SymbolReader& read_symbol) const {
  std::vector<Expr> result;
  for (const Size& size : sizes) {
    const auto* number = std::get_if<std::int64_t>(&size.value);
    if (number != nullptr && (*number < 0 || *number > most))
      refuse("{}[{}] is {}, but must be from 0 to {}, or a symbol", field, result.size(), *number, most);
    result.push_back(number != nullptr ? Expr(*number)
                                       : read_symbol(std::get<std::string>(size.value), result.size()));
  }
  return result;
}

Shape Rules::read_extents(List<Size> extents, const SymbolReader& read_symbol) const {
  if (extents.size() > max_rank) refuse("the rank is {}, over the limit of {}", extents.size(), max_rank);
  return read_sizes("shape", extents, max_extent, read_symbol);
}

Shape Rules::known_shape(List<Size> extents) const {
  const std::vector<std::string>& symbols = graph_.symbols;
  return read_extents(extents, [&](const std::string& name, std::size_t axis) {
    const auto index = static_cast<int>(std::find(symbols.begin(), symbols.end(), name) - symbols.begin());
    if (!is_extent(graph_, index)) {
      refuse("shape[{}] is {}, which is not in the shape of any input{}", axis,
             quote(name.substr(0, max_name_bytes)), suggest(name, {symbols.begin(), symbols.end()}));
    }
    return Expr::variable(index);
  });
}

int Rules::axis(int index, const Shape& extents, std::string_view owner) const {
  const int rank = static_cast<int>(extents.size());
  if (index < -rank || index >= rank) refuse("{} has no axis {}", owner, index);
  return (index + rank) % rank;
}

ValueId Rules::operand(Value value, List<DType> allowed) const {
  const ValueId id = GraphAccess::id(graph_, value);
  if (const TensorDef* tensor = viewed(id)) check_dtype(describe(id), tensor->dtype, allowed);
  return id;
}

std::optional<DType> Rules::cast_of(ValueId value) const {
  const auto* cast = made_by<CastOp>(graph_, under_views(graph_, value));
  return cast == nullptr ? std::nullopt : std::optional(cast->dtype);
}

std::optional<DType> Rules::operand_dtype(List<ValueId> operands, List<DType> allowed) const {
  ValueId first = no_value;
  std::set<DType> casts;
  for (const ValueId id : operands) {
    if (viewed(id) == nullptr) {
      if (const std::optional<DType> cast = cast_of(id)) casts.insert(*cast);
    } else if (first == no_value) {
      first = id;
    } else if (viewed(id)->dtype != viewed(first)->dtype) {
      refuse("{} is {} and {} is {}, but operands share one dtype; cast one of them", describe(first),
             dtype_name(viewed(first)->dtype), describe(id), dtype_name(viewed(id)->dtype));
    }
  }
  if (first != no_value) return viewed(first)->dtype;
  for (const std::set<DType>& dtypes : {casts, source_dtypes(graph_, operands)}) {
    if (dtypes.size() == 1 && contains(allowed, *dtypes.begin())) return *dtypes.begin();
  }
  return std::nullopt;
}

Shape Rules::broadcast(List<ValueId> operands, std::size_t kept) const {
  // Both start from the last axis that broadcasts.
  Shape result;
  std::array<ValueId, max_rank> sources{};
  for (const ValueId value : operands) {
    for (std::size_t axis = 0; axis + kept < shape(value).size(); ++axis) {
      const Expr& extent = shape(value)[shape(value).size() - kept - axis - 1];
      if (axis == result.size()) result.emplace_back(1);
      if (result[axis] == 1) {
        result[axis] = extent;
        sources[axis] = value;
      } else if (extent != 1 && extent != result[axis]) {
        refuse("{} and {} do not broadcast: {} and {} are not the same, and neither is 1",
               describe(sources[axis]), describe(value), show(result[axis]), show(extent));
      }
    }
  }
  return {result.rbegin(), result.rend()};
}

std::vector<Value> Rules::add_node(Op op, std::vector<ValueId> inputs, List<Shape> results, bool is_integer) {
  if (graph_.nodes.size() >= max_ops) refuse("a graph has at most {} ops and constants", max_ops);
  for (const Shape& result : results) {
    if (!fits_memory(result)) refuse("the result {} is over the limit of 2^48 bytes", show(result));
  }
  int depth = 0;
  for (const ValueId input : inputs) {
    if (input != no_value) depth = std::max(depth, graph_.values[input].reduction_depth);
  }
  if (std::holds_alternative<ReduceOp>(op)) ++depth;
  const ScoreUse score_use = score_use_of(*this, op, inputs);
  Node node{std::move(op), std::move(inputs), {}};
  std::vector<Value> values;
  for (const Shape& result : results) {
    node.outputs.push_back(add_value({.shape = result,
                                      .producer = static_cast<int>(graph_.nodes.size()),
                                      .is_integer = is_integer,
                                      .reduction_depth = depth,
                                      .score_use = score_use}));
    values.push_back(GraphAccess::value(graph_, node.outputs.back()));
  }
  graph_.nodes.push_back(std::move(node));
  return values;
}

ValueId Rules::add_value(ValueDef value) {
  graph_.values.push_back(std::move(value));
  graph_.value_origins.push_back(graph_.identity);
  return static_cast<ValueId>(graph_.values.size()) - 1;
}

void Rules::allow_any_pitch(ValueId value) {
  const int input = graph_.values[value].input;
  if (input < 0 || graph_.declares_align[input]) return;
  graph_.tensors[input].align = least_align(graph_.tensors[input].dtype);
}

bool is_extent(const GraphDef& graph, int symbol) {
  return std::any_of(graph.tensors.begin(), graph.tensors.end(), [&](const TensorDef& tensor) {
    const Shape& shape = graph.values[tensor.value].shape;
    return std::find(shape.begin(), shape.end(), Expr::variable(symbol)) != shape.end();
  });
}

bool has_free_pitch(const TensorDef& tensor) {
  const std::vector<std::int64_t> ones(max_symbols, 1);
  return std::any_of(tensor.strides.begin(), tensor.strides.end(), [&](const Expr& stride) {
    return !stride.as_constant() && stride.evaluate(ones) * dtype_bits(tensor.dtype) / 8 % tensor.align != 0;
  });
}

bool fits_memory(const Shape& shape, List<std::int64_t> symbols) {
  // An empty axis counts as 1, because the strides of the others must still fit.
  Expr bytes = 4;
  for (const Expr& extent : shape) {
    const std::int64_t length = symbols.empty() ? extent.as_constant().value_or(1) : extent.evaluate(symbols);
    bytes = bytes * std::max<std::int64_t>(length, 1);
  }
  return bytes.as_constant() <= max_tensor_bytes;
}

}  // namespace kiln
