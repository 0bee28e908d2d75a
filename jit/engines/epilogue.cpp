// Renders a group's pointwise ops, loads and stores. Values are numbered within the group, so equal epilogues
// of different graphs share a kernel, and no name of the user's reaches the source.
#include "jit/engines/epilogue.h"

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

std::string render_compute(const Group& group) {
  Names names;
  for (const ValueId product : group.products())
    names.emplace(product, fmt::format("products[{}][i]", names.size()));
  std::string loads;
  for (std::size_t i = 0; i < group.loads.size(); ++i) {
    loads += fmt::format("    const auto in{0} = input{0}(params, at).load<Width>(at.row, at.column);\n", i);
    names[group.loads[i].value] = fmt::format("in{}[i]", i);
  }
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
  std::string code = fmt::format(
      "struct Epilogue {{\n  using At = Position<batch_axes>;\n"
      "  static constexpr int products = {}, outputs = {}, totals = {};\n  {}\n",
      group.twin != nullptr ? 2 : 1, group.stores.size(), group.totals.size(),
      render_extents(kernel, "", frame));
  const auto view = [&](const std::string& name, const Placement& placement) {
    return render_view(kernel, name, placement.operand, frame, "params.rows", "params.columns");
  };

  std::string inputs;
  for (std::size_t i = 0; i < group.loads.size(); ++i) {
    const std::string name = fmt::format("input{}", i);
    code += fmt::format("  static auto {}(const Params& params, const At& at) {{\n    return {};\n  }}\n",
                        name, view(name, group.loads[i]));
    inputs += fmt::format("    visit({}(params, at));\n", name);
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
  kernel.member(code + render_compute(group) + render_visitor("each_input", inputs) +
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
