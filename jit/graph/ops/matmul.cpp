// Matrix multiplication, plain and grouped.
#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"

namespace kiln {
namespace {

using Form = GroupedMatmulOp::Form;

constexpr DType matmul_dtypes[] = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2};

bool is_fp8(std::optional<DType> dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

class MatmulRules : public Rules {
 public:
  MatmulRules(GraphDef& def, std::string op, Value left, Value right)
      : Rules(def, std::move(op)), a(operand(left, matmul_dtypes)), b(operand(right, matmul_dtypes)) {
    for (const ValueId input : {a, b}) {
      if (shape(input).size() < 2) refuse("{} has fewer than two axes", describe(input));
    }
    if (shape(a).back() != shape(b).end()[-2]) {
      refuse("{} has {} columns, but {} has {} rows; the shapes are [..., m, k] and [..., k, n]", describe(a),
             show(shape(a).back()), describe(b), show(shape(b).end()[-2]));
    }
  }

  Expr rows() const { return shape(a).end()[-2]; }
  Expr columns() const { return shape(b).back(); }

  DType dtype() const {
    // A computed operand is rounded to the answer, so its cast goes before the other operand's dtype.
    if (is_fp8(stated_dtype(a)) && is_fp8(stated_dtype(b)) &&
        (stored_dtype(a) || stored_dtype(b) || cast_of(a) == cast_of(b)))
      return stated_dtype(stored_dtype(b) ? a : b).value();
    if (!is_dequantized(a) && !is_dequantized(b)) return unscaled_dtype();
    const ValueId other = is_dequantized(a) ? b : a;
    if (is_dequantized(other) || is_fp8(stated_dtype(other))) return DType::bf16;
    return operand_dtype({other}, wide_float_dtypes).value_or(DType::f32);
  }

  Form form() const {
    const std::size_t left = shape(a).size(), right = shape(b).size();
    if (left == 2 && right <= 3) return right == 3 ? Form::packed_rows : Form::packed_k;
    if (left != 3 || right != 3) {
      refuse("{} and {} must be [m, k] and [g, k, n], [g, m, k] and [g, k, n], or [m, k] and [k, n]",
             describe(a), describe(b));
    }
    if (shape(a)[0] != shape(b)[0]) refuse("{} and {} must have as many groups", describe(a), describe(b));
    return Form::masked_rows;
  }

  std::int64_t groups(ValueId offsets) const {
    const bool masked = form() == Form::masked_rows;
    const std::string name = fmt::format("the {} ({})", masked ? "counts" : "offsets", describe(offsets));
    if (declared(offsets) == nullptr) refuse("{} must be a declared input", name);
    check_dtype(name, declared(offsets)->dtype, {DType::i32});

    const bool in_weights = form() != Form::packed_k;
    if (!in_weights && shape(offsets).size() != 1) refuse("{} must be [g + 1]", name);
    const Expr counted = in_weights ? shape(b)[0] : shape(offsets)[0] + -1;
    const std::int64_t count = counted.as_constant().value_or(0);
    if (count < 1)
      refuse("the groups of {} must be a fixed number from 1", describe(in_weights ? b : offsets));
    const Shape expected{masked ? count : count + 1};
    if (shape(offsets) != expected) refuse("{} must be {} for {} groups", name, show(expected), count);
    if (expected[0] != 1 && declared(offsets)->strides[0] != 1) refuse("{} must have stride 1", name);
    return count;
  }

  void check_bias(ValueId bias, std::int64_t count) const {
    if (form() == Form::packed_k) refuse("a GEMM whose offsets divide k takes no bias");
    if (declared(bias) == nullptr) refuse("the bias ({}) must be a declared input", describe(bias));
    const Shape expected{count, columns()};
    if (shape(bias) != expected) refuse("the bias ({}) must be {}", describe(bias), show(expected));
  }

  const ValueId a, b;

 private:
  bool is_dequantized(ValueId value) const { return made_by<DequantizeOp>(graph(), value) != nullptr; }

  std::optional<DType> stated_dtype(ValueId value) const {
    return stored_dtype(value) ? stored_dtype(value) : cast_of(value);
  }

  DType unscaled_dtype() const {
    // Quantised data is read as an input of its dtype is.
    if (stored_dtype(a) && stored_dtype(b) && stored_dtype(a) != stored_dtype(b)) {
      refuse("{} is {} and {} is {}, but operands share one dtype; cast {}one of them", describe(a),
             dtype_name(stored_dtype(a).value()), describe(b), dtype_name(stored_dtype(b).value()),
             is_fp8(stored_dtype(a)) || is_fp8(stored_dtype(b)) ? "or dequantize " : "");
    }
    for (const ValueId input : {a, b}) {
      if (const auto stored = stored_dtype(input)) return *stored;
    }
    return operand_dtype({a, b}, wide_float_dtypes).value_or(DType::f32);
  }
};

std::vector<Value> build_matmul(Graph& graph, const OpEntry& entry) {
  return {graph.matmul(entry.in[0], entry.in[1], std::get<MatmulOp>(entry.op).precision)};
}

std::vector<Value> build_grouped_matmul(Graph& graph, const OpEntry& entry) {
  return {graph.grouped_matmul(entry.in[0], entry.in[1], entry.in[2], entry.named("bias"))};
}

}  // namespace

std::vector<OpDefinition> matmul_ops() {
  const Attribute form{"", [](const Op& op) {
                         return fmt::format("form={}", static_cast<int>(std::get<GroupedMatmulOp>(op).form));
                       }};
  return {{.name = "matmul",
           .prototype = MatmulOp{},
           .operand_count = 2,
           .operands = "a and b",
           .attributes = {attribute("", &MatmulOp::operand_dtype),
                          choice("precision", &MatmulOp::precision, {"f32", "tf32"})},
           .build = build_matmul},
          {.name = "grouped_matmul",
           .prototype = GroupedMatmulOp{},
           .operand_count = 3,
           .operands = "a, b and offsets",
           .attributes = {attribute("", &GroupedMatmulOp::operand_dtype), form},
           .named_inputs = {{"bias", GroupedMatmulOp::bias}},
           .side_inputs = ~0U << GroupedMatmulOp::offsets,
           .build = build_grouped_matmul}};
}

Value Graph::matmul(Value a, Value b, Precision precision) {
  MatmulRules rules(*def_, "matmul", a, b);
  if (precision != Precision::f32 && precision != Precision::tf32)
    rules.refuse("{} is not a precision", static_cast<int>(precision));
  const DType dtype = rules.dtype();
  Shape shape = rules.broadcast({rules.a, rules.b}, 2);
  shape.insert(shape.end(), {rules.rows(), rules.columns()});
  return rules.add_node(MatmulOp{dtype, dtype == DType::f32 ? precision : Precision::f32}, {rules.a, rules.b},
                        {shape})[0];
}

Value Graph::grouped_matmul(Value a, Value b, Value offsets, std::optional<Value> bias) {
  MatmulRules rules(*def_, "grouped_matmul", a, b);
  const std::vector inputs{rules.a, rules.b, GraphAccess::id(*def_, offsets),
                           bias ? rules.operand(*bias, wide_float_dtypes) : no_value};
  const GroupedMatmulOp op{rules.dtype(), rules.form()};
  const std::int64_t groups = rules.groups(inputs[GroupedMatmulOp::offsets]);
  if (bias) rules.check_bias(inputs[GroupedMatmulOp::bias], groups);

  Shape shape{rules.rows(), rules.columns()};
  if (op.form != Form::packed_rows) shape.insert(shape.begin(), groups);
  return rules.add_node(op, inputs, {shape})[0];
}

}  // namespace kiln
