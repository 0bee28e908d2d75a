// What the parts of the builder share: refusals, and the rules that hold for many ops.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/support/fail.h"

namespace kiln {

inline constexpr DType readable_dtypes[] = {DType::f32,  DType::f16, DType::bf16,   DType::e4m3,
                                            DType::e5m2, DType::i32, DType::boolean};
inline constexpr DType writable_dtypes[] = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2};
inline constexpr DType wide_float_dtypes[] = {DType::f32, DType::f16, DType::bf16};

// One call of the builder. Every refusal starts with `subject`: "matmul", or `input "x"`.
class Rules {
 public:
  Rules(GraphDef& graph, std::string subject) : graph_(graph), subject_(std::move(subject)) {}

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> rule, Args&&... args) const {
    fail(ErrorCode::invalid_graph, "{}: {}", subject_, fmt::format(rule, std::forward<Args>(args)...));
  }

  const GraphDef& graph() const { return graph_; }
  const Shape& shape(ValueId value) const { return graph_.values[value].shape; }
  const TensorDef* declared(ValueId value) const { return input_of(graph_, value); }
  // The same under any strided views.
  const TensorDef* viewed(ValueId value) const { return declared(under_views(graph_, value)); }

  // The dtype that a value's elements have in memory, under any dequantize: that of an input, or of the data
  // of a quantize. Nothing for other computed values.
  std::optional<DType> stored_dtype(ValueId value) const;

  std::string show(const Expr& size) const { return size.to_string(graph_.symbols); }
  std::string show(const Shape& sizes) const;
  // `"x" [m, 4096]`, or `a computed [m, 4096]`.
  std::string describe(ValueId value) const;

  void check_name(std::string_view name) const;
  void check_dtype(std::string_view what, DType dtype, List<DType> allowed) const;
  // Numbers from 0 to `most`, and symbols, which `read_symbol` gets with their positions.
  using SymbolReader = std::function<Expr(const std::string& name, std::size_t position)>;
  std::vector<Expr> read_sizes(std::string_view field, List<Size> sizes, std::int64_t most,
                               const SymbolReader& read_symbol) const;
  Shape read_extents(List<Size> extents, const SymbolReader& read_symbol) const;
  // A shape of numbers, and of symbols that tensors have brought.
  Shape known_shape(List<Size> extents) const;
  // Counted from 0, where `index` may count from the end. `owner` names what has the shape.
  int axis(int index, const Shape& extents, std::string_view owner) const;
  int axis(int index, ValueId value) const { return axis(index, shape(value), describe(value)); }
  // Refuses a declared input of any other dtype.
  ValueId operand(Value value, List<DType> allowed = readable_dtypes) const;
  // The dtype of the cast that gives a value, under any strided views.
  std::optional<DType> cast_of(ValueId value) const;
  // The one dtype that the operands of a GEMM are read as; nothing if they are all computed, and neither
  // their casts nor the inputs behind them agree on an allowed one.
  std::optional<DType> operand_dtype(List<ValueId> operands, List<DType> allowed) const;
  // NumPy's rule, over all but the last `kept` axes of each. A symbol matches only itself and 1.
  Shape broadcast(List<ValueId> operands, std::size_t kept = 0) const;

  // These change the graph, so they follow every check. add_node gives the node's results.
  std::vector<Value> add_node(Op op, std::vector<ValueId> inputs, List<Shape> results,
                              bool is_integer = false);
  ValueId add_value(ValueDef value);
  // For an input with one number for each row or page, whose rows may be of any length.
  void allow_any_pitch(ValueId value);

 private:
  GraphDef& graph_;
  std::string subject_;
};

// Whether a symbol is in the shape of a tensor, and not only in strides.
bool is_extent(const GraphDef& graph, int symbol);

// Whether some values of the symbols would make a stride break the tensor's alignment.
bool has_free_pitch(const TensorDef& tensor);

// Whether these elements, compact and in f32, stay within max_tensor_bytes. `symbols` defaults to all 1.
bool fits_memory(const Shape& shape, List<std::int64_t> symbols = {});

}  // namespace kiln
