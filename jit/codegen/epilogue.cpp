// Renders a group's pointwise ops, loads and stores.
#include "jit/codegen/epilogue.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "jit/codegen/expressions.h"
#include "jit/codegen/reduce_step.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

// The views that an epilogue loads from, in the order of their names `in0`, `in1`, ...
using Inputs = std::vector<std::string>;

std::string add_input(Inputs& inputs, std::string view) {
  inputs.push_back(std::move(view));
  return fmt::format("in{}[i]", inputs.size() - 1);
}

std::string input_name(const Inputs& inputs) { return fmt::format("input{}", inputs.size()); }

std::string_view row_end(const FusionGroup& fusion) {
  return fusion.grouping ? "at.bounds.row_end" : "params.rows";
}

// A GEMM's accumulator with its scales and its group's bias.
std::string render_accumulator(KernelBuilder& kernel, const FusionGroup& fusion, const Frame& frame,
                               std::size_t index, Inputs& inputs) {
  const ScaleAndBias& outer = fusion.scales_and_bias[index];
  std::string value = fmt::format("accumulators[{}][i]", index);
  if (!outer.scales.empty()) {
    value += fmt::format(
        " * ({})", join(outer.scales, " * ", [&](const Scales& scales) {
          // A View loads in vectors, and serves wherever the scales broadcast.
          const bool broadcasts =
              std::all_of(scales.block.begin(), scales.block.end(), [](auto block) { return block <= 1; });
          return add_input(inputs, broadcasts ? render_view(kernel, input_name(inputs), scales.operand, frame,
                                                            row_end(fusion), "params.columns")
                                              : render_scales(kernel, input_name(inputs), scales, frame,
                                                              row_end(fusion), "params.columns"));
        }));
  }
  if (outer.bias) {
    value += " + " + add_input(inputs, render_view(kernel, input_name(inputs), *outer.bias, frame,
                                                   row_end(fusion), "params.columns"));
  }
  return fusion.grouping ? fmt::format("(at.row < at.bounds.live_end ? {} : 0.0f)", value) : value;
}

// What tile/groups.cuh asks of a Config.
void render_grouping(KernelBuilder& kernel, const std::optional<Grouping>& grouping) {
  constexpr std::array forms{"packed_rows", "masked_rows", "packed_k"};
  kernel.member(fmt::format("static constexpr auto group_form = GroupForm::{};",
                            grouping ? forms[static_cast<int>(grouping->form)] : "none"));
  if (!grouping) return;
  const std::string address = kernel.address("offsets", DType::i32, grouping->offsets.location);
  kernel.member(fmt::format("static int group_offset(const Params& params, int i) {{ return {}[i * {}]; }}",
                            address,
                            kernel.stride_or_literal("offsets_stride", grouping->offsets.stride(-1))));
}

// A row kernel's reductions read a product as its factors, so that a sum of products compiles to FMAs.
bool is_row_product(const FusionGroup& fusion, const Node& node) {
  const auto* op = std::get_if<PointwiseOp>(&node.op);
  return fusion.kind == FusionKind::row && op != nullptr && op->kind == PointwiseKind::mul;
}

// The operand of a reduction.
std::string render_term(const FusionGroup& fusion, const Expressions& names, ValueId value) {
  for (const Node* node : fusion.epilogue) {
    if (node->outputs[0] == value && is_row_product(fusion, *node))
      return fmt::format("{} * {}", names.in_f32(node->inputs[0]), names.in_f32(node->inputs[1]));
  }
  return names.in_f32(value);
}

// In a row kernel, the operands of the reductions follow all other results.
std::string render_compute(const FusionGroup& fusion, Expressions& names, std::size_t inputs) {
  const bool is_row = fusion.kind == FusionKind::row;
  std::string loads;
  for (std::size_t i = 0; i < inputs; ++i) {
    loads += is_row ? fmt::format("    const auto& in{0} = loaded[{0}];\n", i)
                    : fmt::format(
                          "    const auto in{0} = input{0}(params, at).load<Width>(at.row, at.column);\n", i);
  }
  std::string body;
  for (int reduced = 0; const Node* node : fusion.epilogue) {
    if (kind_of(*node) != FusionKind::reduce) {
      body += names.render(*node, "      ", is_row_product(fusion, *node));
      continue;
    }
    body += fmt::format("      results[outputs + reductions + quantized + {}][i] = {};\n", reduced,
                        render_term(fusion, names, node->inputs[0]));
    names.bind(node->outputs[0], fmt::format("reduced[{}]", reduced++));
  }
  for (int index = 0; const auto& [value, output] : fusion.stores) {
    body += fmt::format("      results[{}][i] = {};\n", index++,
                        output.dtype == DType::i32 ? fmt::format("__int_as_float({})", names.in_i32(value))
                                                   : names.in_f32(value));
  }
  for (std::size_t i = 0; i < fusion.reductions.size(); ++i) {
    body += fmt::format("      results[outputs + {}][i] = {};\n", i,
                        render_term(fusion, names, fusion.reductions[i].value));
  }
  for (std::size_t i = 0; i < fusion.quantizations.size(); ++i) {
    body += fmt::format("      results[Quantized{}::result][i] = {};\n", i,
                        names.in_f32(fusion.quantizations[i].value));
  }
  return fmt::format(
      R"(  template <int Width>
  static void compute(const Params& params, const At& at, {}, Strip<Width>* results) {{
{}#pragma unroll
    for (int i = 0; i < Width; ++i) {{
{}    }}
  }}
)",
      is_row ? "const Strip<Width>* loaded, const float* reduced" : "const Strip<Width>* accumulators", loads,
      body);
}

std::string render_visitor(std::string_view name, std::string_view visits) {
  return fmt::format(
      "  template <class Visit>\n  static void {}(const Params& params, const At& at, Visit visit) {{\n{}  "
      "}}\n",
      name, visits);
}

// The arguments that describe an output to a visitor: its View, and its TensorMap if it has one.
std::string render_output(KernelBuilder& kernel, const std::string& name, const Operand& output,
                          const FusionGroup& fusion, const Frame& frame, int chunk_columns,
                          bool transposed = false) {
  const Frame own = transposed ? frame.transposed() : frame;
  // Of a row's threads, the first stores a result that is one number for the row.
  const bool is_per_row = fusion.kind == FusionKind::row && output.shape != fusion.shape;
  std::array<std::string_view, 2> extents{row_end(fusion), is_per_row ? "1" : "params.columns"};
  std::array box{16, box_columns(output, chunk_columns)};
  std::string view = render_view(kernel, name, output, own, extents[transposed], extents[!transposed]);
  if (chunk_columns == 0 || !tma_can_store(output, own.column)) return view;
  return view + ", " +
         kernel.tensor_map(name + "_map", output.location,
                           map_recipe(output, own, box[transposed], box[!transposed]));
}

// A function that gives the View of a tensor with an element for each block.
std::string render_by_block(KernelBuilder& kernel, std::string_view function, std::size_t index,
                            const Operand& tensor, const FusionGroup& fusion, const Frame& frame) {
  const Quantization& one = fusion.quantizations[index];
  std::string body;
  for (std::size_t i = 0; i < frame.batch.size(); ++i) {
    if (const std::int64_t block = one.block_along(frame.batch[i].index); block != 1)
      body += fmt::format("      at.batch[{0}] = block_index<{1}>(at.batch[{0}]);\n", i, block);
  }
  const auto count = [&](const Axis& axis, std::string_view extent) {
    return fmt::format("block_count<{}>({})", one.block_along(axis.index), extent);
  };
  // With one column, nothing moves in vectors.
  return fmt::format("    static auto {}(const Params& params, At at) {{\n{}      return {};\n    }}\n",
                     function, body,
                     render_view(kernel, fmt::format("{}{}", function, index), tensor,
                                 {frame.batch, frame.row, {frame.column.index, 1}},
                                 count(frame.row, row_end(fusion)), count(frame.column, "params.columns")));
}

// The struct that tile/quantize.cuh describes.
std::string render_quantization(KernelBuilder& kernel, std::size_t index, const FusionGroup& fusion,
                                const Frame& frame, int chunk_columns) {
  const Quantization& one = fusion.quantizations[index];
  const std::int64_t columns = one.block_along(frame.column.index);
  const bool transposed = is_transposed(one.data, frame);
  std::string code = fmt::format(
      R"(  struct Quantized{0} {{
    using Element = {1};
    using Scale = {2};
    static constexpr int result = outputs + reductions + {0}, rows = {3}, columns = {4};
    static constexpr bool partial_columns = {5}, transposed = {6}, spread = {7};
)",
      index, dtype_name(one.data.dtype), dtype_name(one.scales.operand.dtype),
      one.block_along(frame.row.index), columns,
      columns == 0 || frame.column.extent.as_constant().value_or(1) % columns != 0, transposed,
      one.maxima.has_value());
  code += render_by_block(kernel, "scales", index, one.scales.operand, fusion, frame);
  if (one.maxima) code += render_by_block(kernel, "maxima", index, *one.maxima, fusion, frame);
  const std::string data =
      render_output(kernel, fmt::format("data{}", index), one.data, fusion, frame, chunk_columns, transposed);
  return code + render_visitor("visit_data", fmt::format("    visit({});\n", data)) + "  };\n";
}

}  // namespace

void render_epilogue(KernelBuilder& kernel, const FusionGroup& fusion, const Frame& frame,
                     int chunk_columns) {
  kernel.constant("batch_axes", static_cast<int>(frame.batch.size()));
  render_grouping(kernel, fusion.grouping);
  std::string code = fmt::format(
      "struct Epilogue {{\n  using At = Position<batch_axes>;\n"
      "  static constexpr int gemms = {}, outputs = {}, reductions = {}, quantized = {};\n  {}\n",
      fusion.dual != nullptr ? 2 : 1, fusion.stores.size(), fusion.reductions.size(),
      fusion.quantizations.size(), render_extents(kernel, "", frame));
  code += fmt::format("  static int row_end(const Params& params, const At& at) {{ return {}; }}\n",
                      row_end(fusion));

  std::set<ValueId> exact;
  for (const Placement& store : fusion.stores) {
    if (store.operand.dtype == DType::i32) exact.insert(store.value);
  }
  Expressions names(*fusion.problem, frame, "at.column + i", fusion.epilogue, exact);
  Inputs views;
  for (std::size_t index = 0; const ValueId gemm : fusion.accumulators())
    names.bind(gemm, render_accumulator(kernel, fusion, frame, index++, views));
  for (const Placement& load : fusion.loads) {
    names.bind_load(
        load, render_view(kernel, input_name(views), load.operand, frame, row_end(fusion), "params.columns"),
        [&](std::string view) { return add_input(views, std::move(view)); });
  }

  std::string inputs;
  for (std::size_t i = 0; i < views.size(); ++i) {
    code += fmt::format(
        "  static auto input{}(const Params& params, const At& at) {{\n    return {};\n  }}\n", i, views[i]);
    inputs += fmt::format("    visit(input{}(params, at));\n", i);
  }
  std::string outputs;
  for (std::size_t i = 0; i < fusion.stores.size(); ++i) {
    outputs += fmt::format("    visit({}, {});\n", i,
                           render_output(kernel, fmt::format("output{}", i), fusion.stores[i].operand, fusion,
                                         frame, chunk_columns));
  }
  std::string reductions;
  for (std::size_t i = 0; i < fusion.reductions.size(); ++i) {
    reductions += fmt::format("    visit({0}, {1}{{}}, params.partials{0});\n", i,
                              reduction_type(fusion.reductions[i].kind));
  }
  std::string quantized;
  for (std::size_t i = 0; i < fusion.quantizations.size(); ++i) {
    code += render_quantization(kernel, i, fusion, frame, chunk_columns);
    quantized += fmt::format("    visit(Quantized{}{{}});\n", i);
  }
  kernel.member(code + render_compute(fusion, names, views.size()) + render_visitor("each_input", inputs) +
                render_visitor("each_output", outputs) + render_visitor("each_reduction", reductions) +
                render_visitor("each_quantized", quantized) + "};");
}

void add_step_with_reductions(PlanBuilder& plan, KernelBuilder& kernel, const FusionGroup& fusion,
                              const Shape& partials_shape) {
  struct Pairs {
    std::vector<Operand> partials, destinations;
  };
  std::map<Reduction, Pairs> by_kind;
  for (std::size_t i = 0; i < fusion.reductions.size(); ++i) {
    auto& [partials, destinations] = by_kind[fusion.reductions[i].kind];
    partials.push_back(plan.workspace.allocate(DType::f32, partials_shape));
    destinations.push_back(fusion.reductions[i].destination);
    kernel.address(fmt::format("partials{}", i), DType::f32, partials.back().location);
  }
  plan.add_step(kernel);
  for (const auto& [kind, pairs] : by_kind)
    add_reduce_step(plan, kind, pairs.partials, {0}, pairs.destinations);
}

}  // namespace kiln
