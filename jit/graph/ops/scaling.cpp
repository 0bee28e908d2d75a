// Block scales: dequantize and quantize.
#include "jit/graph/ops/scaling.h"

#include <algorithm>

#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"

namespace kiln {
namespace {

using Block = std::vector<std::int64_t>;

constexpr DType narrow_dtypes[] = {DType::e4m3, DType::e5m2, DType::e2m1};
constexpr DType scale_dtypes[] = {DType::f32, DType::f16, DType::bf16, DType::e8m0, DType::e4m3};

class ScalingRules : public Rules {
 public:
  ScalingRules(GraphDef& def, std::string op, Value data, List<DType> dtypes)
      : Rules(def, std::move(op)), data_(operand(data, dtypes)) {}

  ValueId data() const { return data_; }

  // A block that covers a fixed axis becomes 0, except on the last `kept` axes.
  Block read_block(List<std::int64_t> given, std::size_t kept = 0) const {
    const Shape& extents = shape(data_);
    if (given.size() != extents.size()) {
      refuse("the block [{}] must have an extent for each axis of {}", join(given), describe(data_));
    }
    Block block(given.begin(), given.end());
    for (std::size_t axis = 0; axis < block.size(); ++axis) {
      if (block[axis] < 0 || block[axis] > max_extent) {
        refuse("block[{}] is {}, but must be from 1 to {}, or 0 for the whole axis", axis, block[axis],
               max_extent);
      }
      const std::int64_t extent = extents[axis].as_constant().value_or(0);
      if (axis + kept < block.size() && extent > 0 && extent <= block[axis]) block[axis] = 0;
    }
    return block;
  }

  Block broadcast_block(ValueId scales) const {
    const Shape &extents = shape(data_), &given = shape(scales);
    Block block(extents.size());
    for (std::ptrdiff_t axis = -1; axis >= -std::ssize(given); --axis) {
      const Expr& extent = given.end()[axis];
      if (axis < -std::ssize(extents) || (extent != 1 && extent != extents.end()[axis])) {
        refuse("with no block, the scales ({}) must broadcast to {}", describe(scales), describe(data_));
      }
      block.end()[axis] = extent == 1 ? 0 : 1;
    }
    return block;
  }

  void check_swizzle(const Block& block) const {
    if (block.size() < 2 || std::min(block.end()[-2], block.back()) != 1 || block.end()[-2] == block.back()) {
      refuse("swizzled scales need a block that ends in [1, n] or [n, 1], with n above 1");
    }
    if (block.size() == max_rank) refuse("swizzled scales need data of a rank below {}", max_rank);
  }

  void check_scales(ValueId scales, const Shape& expected, List<std::int64_t> block) const {
    Shape given = shape(scales);
    if (given.size() < expected.size()) given.insert(given.begin(), expected.size() - given.size(), 1);
    // An input cannot be declared with a quotient. A launch checks that the symbol in its place is enough.
    const auto is_quotient = [](const Expr& size) { return !size.as_constant() && !size.as_variable(); };
    const auto fits = [&](const Expr& size, const Expr& wanted) {
      return size == wanted ||
             (is_quotient(wanted) && size.as_variable() && size.variables() != wanted.variables());
    };
    if (std::equal(given.begin(), given.end(), expected.begin(), expected.end(), fits)) return;
    refuse("the scales of {} in blocks of [{}] must be {}{}, but are {}", describe(data_), join(block),
           show(expected),
           std::any_of(expected.begin(), expected.end(), is_quotient)
               ? ", with a symbol of its own for each quotient"
               : "",
           describe(scales));
  }

 private:
  ValueId data_;
};

std::vector<Value> build_dequantize(Graph& graph, const OpEntry& entry) {
  const auto& op = std::get<DequantizeOp>(entry.op);
  return {graph.dequantize(entry.in[0], entry.in[1], op.block, op.layout)};
}

std::vector<Value> build_quantize(Graph& graph, const OpEntry& entry) {
  const auto dtype_of = [&](QuantizeOp::Output result, std::string_view key, DType given) {
    if (entry.field.find(key)) return given;
    if (const auto stored = entry.stored_dtype(result)) return *stored;
    entry.field.refuse("needs {}, as no output stores that result", quote(key));
  };
  const auto& op = std::get<QuantizeOp>(entry.op);
  const DType dtype = dtype_of(QuantizeOp::data, "dtype", op.dtype);
  const Quantized result = graph.quantize(entry.in[0], op.block, dtype,
                                          dtype_of(QuantizeOp::scales, "scale_dtype", op.scale_dtype));
  return {result.data, result.scales};
}

}  // namespace

std::vector<OpDefinition> scaling_ops() {
  return {{.name = "dequantize",
           .prototype = DequantizeOp{},
           .operand_count = 2,
           .operands = "data and scales",
           .attributes = {attribute("block", &DequantizeOp::block),
                          choice("layout", &DequantizeOp::layout, {"linear", "swizzled"})},
           .side_inputs = ~0U,
           .build = build_dequantize},
          {.name = "quantize",
           .prototype = QuantizeOp{},
           .operand_count = 1,
           .operands = "one operand",
           .attributes = {attribute("block", &QuantizeOp::block, Attribute::required),
                          attribute("dtype", &QuantizeOp::dtype),
                          attribute("scale_dtype", &QuantizeOp::scale_dtype)},
           .build = build_quantize}};
}

Value Graph::dequantize(Value data, Value scales, List<std::int64_t> block, ScaleLayout layout) {
  ScalingRules rules(*def_, "dequantize", data, narrow_dtypes);
  if (!rules.stored_dtype(rules.data())) {
    rules.refuse("{} is not a declared input, the data of a quantize, or another dequantize",
                 rules.describe(rules.data()));
  }
  if (layout != ScaleLayout::linear && layout != ScaleLayout::swizzled) {
    rules.refuse("{} is not a layout of scales", static_cast<int>(layout));
  }
  const ValueId factors = rules.operand(scales, scale_dtypes);
  const Shape shape = rules.shape(rules.data());
  const bool is_swizzled = layout == ScaleLayout::swizzled;
  DequantizeOp op{{}, layout};
  if (block.empty() && !is_swizzled) {
    op.block = rules.broadcast_block(factors);
  } else {
    // The last two extents tell a swizzle's lines from its blocks, so they stay as given.
    op.block = rules.read_block(block, is_swizzled ? 2 : 0);
    if (is_swizzled) rules.check_swizzle(op.block);
    rules.check_scales(factors, scale_shape(shape, op.block, layout), block);
  }
  const Value result = rules.add_node(std::move(op), {rules.data(), factors}, {shape})[0];
  if (const TensorDef* tensor = rules.declared(factors); tensor != nullptr && has_free_pitch(*tensor)) {
    rules.allow_any_pitch(factors);
  }
  return result;
}

Quantized Graph::quantize(Value x, List<std::int64_t> block, DType dtype, DType scale_dtype) {
  ScalingRules rules(*def_, "quantize", x, readable_dtypes);
  rules.check_dtype("the dtype", dtype, {DType::e4m3, DType::e5m2});
  rules.check_dtype("the scale_dtype", scale_dtype, {DType::f32, DType::e8m0});
  const QuantizeOp op{rules.read_block(block), dtype, scale_dtype};
  const Shape shape = rules.shape(rules.data());
  const std::vector<Value> results =
      rules.add_node(op, {rules.data()}, {shape, scale_shape(shape, op.block)});
  return {results[QuantizeOp::data], results[QuantizeOp::scales]};
}

}  // namespace kiln
