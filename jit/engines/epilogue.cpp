// Renders a group's pointwise ops, loads and stores. Values are numbered within the group, so equal epilogues
// of different graphs share a kernel, and no name of the user's reaches the source.
#include "jit/engines/epilogue.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "jit/engines/pointwise/reduce_step.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

using Names = std::map<ValueId, std::string>;

std::string render_op(const Node& node, const Names& names) {
  if (const auto* constant = std::get_if<ConstantOp>(&node.op)) {
    return fmt::format("__uint_as_float({:#x}) /* {} */", std::bit_cast<std::uint32_t>(constant->number),
                       constant->number);
  }
  const std::string operands = join(node.inputs, ", ", [&](ValueId input) { return names.at(input); });
  if (const auto* cast = std::get_if<CastOp>(&node.op))
    return fmt::format("ops::cast<{}>({})", dtype_name(cast->dtype), operands);
  return fmt::format("ops::{}({})", pointwise_name(std::get<PointwiseOp>(node.op).kind), operands);
}

// The views that an epilogue loads from, in the order of their names `in0`, `in1`, ...
using Inputs = std::vector<std::string>;

std::string add_input(Inputs& inputs, std::string view) {
  inputs.push_back(std::move(view));
  return fmt::format("in{}[i]", inputs.size() - 1);
}

std::string input_name(const Inputs& inputs) { return fmt::format("input{}", inputs.size()); }

std::string_view row_end(const Group& group) { return group.grouping ? "at.bounds.row_end" : "params.rows"; }

// A product's accumulator with its scales and its group's bias.
std::string render_product(KernelBuilder& kernel, const Group& group, const Frame& frame, std::size_t index,
                           Inputs& inputs) {
  const ProductFinish& finish = group.finishes[index];
  std::string value = fmt::format("products[{}][i]", index);
  if (!finish.scales.empty()) {
    value += fmt::format(
        " * ({})", join(finish.scales, " * ", [&](const Scales& scales) {
          // A View loads in vectors, and serves wherever the scales broadcast.
          const bool broadcasts =
              std::all_of(scales.block.begin(), scales.block.end(), [](auto block) { return block <= 1; });
          return add_input(inputs, broadcasts ? render_view(kernel, input_name(inputs), scales.operand, frame,
                                                            row_end(group), "params.columns")
                                              : render_scales(kernel, input_name(inputs), scales, frame,
                                                              row_end(group), "params.columns"));
        }));
  }
  if (finish.bias) {
    value += " + " + add_input(inputs, render_view(kernel, input_name(inputs), *finish.bias, frame,
                                                   row_end(group), "params.columns"));
  }
  return group.grouping ? fmt::format("(at.row < at.bounds.live_end ? {} : 0.0f)", value) : value;
}

// What tile/groups.cuh asks of a Config.
void render_grouping(KernelBuilder& kernel, const std::optional<Grouping>& grouping) {
  constexpr std::array forms{"packed_rows", "masked_rows", "packed_depth"};
  kernel.member(fmt::format("static constexpr auto group_form = GroupForm::{};",
                            grouping ? forms[static_cast<int>(grouping->form)] : "none"));
  if (!grouping) return;
  const std::string address = kernel.address("offsets", DType::i32, grouping->offsets.location);
  kernel.member(fmt::format("static int group_offset(const Params& params, int i) {{ return {}[i * {}]; }}",
                            address,
                            kernel.stride_or_literal("offsets_stride", grouping->offsets.stride(-1))));
}

std::string render_compute(const Group& group, Names names, std::size_t inputs) {
  std::string loads;
  for (std::size_t i = 0; i < inputs; ++i)
    loads += fmt::format("    const auto in{0} = input{0}(params, at).load<Width>(at.row, at.column);\n", i);
  std::string body;
  for (std::size_t i = 0; i < group.epilogue.size(); ++i) {
    body += fmt::format("      const float t{} = {};\n", i, render_op(*group.epilogue[i], names));
    names[group.epilogue[i]->outputs[0]] = fmt::format("t{}", i);
  }
  for (std::size_t i = 0; i < group.stores.size(); ++i) {
    body += fmt::format("      results[{}][i] = {};\n", i, names.at(group.stores[i].value));
  }
  for (std::size_t i = 0; i < group.totals.size(); ++i) {
    body += fmt::format("      results[outputs + {}][i] = {};\n", i, names.at(group.totals[i].value));
  }
  return fmt::format(R"(  template <int Width>
  static void compute(const Params& params, const At& at, const Strip<Width>* products, Strip<Width>* results) {{
{}#pragma unroll
    for (int i = 0; i < Width; ++i) {{
{}    }}
  }}
)",
                     loads, body);
}

std::string render_visitor(std::string_view name, std::string_view visits) {
  return fmt::format(
      "  template <class Visit>\n  static void {}(const Params& params, const At& at, Visit visit) {{\n{}  "
      "}}\n",
      name, visits);
}

}  // namespace

void render_epilogue(KernelBuilder& kernel, const Group& group, const Frame& frame, int box_columns) {
  kernel.constant("batch_axes", static_cast<int>(frame.batch.size()));
  render_grouping(kernel, group.grouping);
  std::string code = fmt::format(
      "struct Epilogue {{\n  using At = Position<batch_axes>;\n"
      "  static constexpr int products = {}, outputs = {}, totals = {};\n  {}\n",
      group.twin != nullptr ? 2 : 1, group.stores.size(), group.totals.size(),
      render_extents(kernel, "", frame));
  code += fmt::format("  static int row_end(const Params& params, const At& at) {{ return {}; }}\n",
                      row_end(group));
  const auto view = [&](const std::string& name, const Placement& placement) {
    return render_view(kernel, name, placement.operand, frame, row_end(group), "params.columns");
  };

  Names names;
  Inputs views;
  for (const ValueId product : group.products())
    names.emplace(product, render_product(kernel, group, frame, names.size(), views));
  for (const Placement& load : group.loads)
    names[load.value] = add_input(views, view(input_name(views), load));

  std::string inputs;
  for (std::size_t i = 0; i < views.size(); ++i) {
    code += fmt::format(
        "  static auto input{}(const Params& params, const At& at) {{\n    return {};\n  }}\n", i, views[i]);
    inputs += fmt::format("    visit(input{}(params, at));\n", i);
  }
  std::string outputs;
  for (std::size_t i = 0; i < group.stores.size(); ++i) {
    const std::string name = fmt::format("output{}", i);
    const Operand& operand = group.stores[i].operand;
    std::string destination = view(name, group.stores[i]);
    if (box_columns > 0) {
      destination += ", " + kernel.tensor_map(name + "_map", operand.location,
                                              map_recipe(operand, frame, 16, box_columns));
    }
    outputs += fmt::format("    visit({}, {});\n", i, destination);
  }
  std::string totals;
  for (std::size_t i = 0; i < group.totals.size(); ++i) {
    totals += fmt::format("    visit({0}, {1}{{}}, params.partials{0});\n", i,
                          reduction_type(group.totals[i].kind));
  }
  kernel.member(code + render_compute(group, names, views.size()) + render_visitor("each_input", inputs) +
                render_visitor("each_output", outputs) + render_visitor("each_total", totals) + "};");
}

void add_step_with_totals(PlanBuilder& plan, KernelBuilder& kernel, const Group& group, int warps) {
  std::vector<Operand> partials;
  for (std::size_t i = 0; i < group.totals.size(); ++i) {
    partials.push_back(plan.workspace.allocate(DType::f32, {kernel.shape.grid[0] * warps}));
    kernel.address(fmt::format("partials{}", i), DType::f32, partials.back().location);
  }
  plan.add_step(kernel);
  for (std::size_t i = 0; i < group.totals.size(); ++i) {
    add_reduce_step(plan, group.totals[i].kind, partials[i], {0}, group.totals[i].destination);
  }
}

}  // namespace kiln
