// Building a call of a user's device function.
#include "jit/graph/function.h"

#include <algorithm>

#include "jit/graph/rules.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

void check_definition(const Rules& rules, const DeviceFunction& function) {
  const std::string& name = function.name;
  rules.check_name(name);
  if (!is_identifier(name)) rules.refuse("the function's name, {}, is not a C identifier", quote(name));
  if (name.starts_with("kiln_")) rules.refuse("{}: names that start with kiln_ are Kiln's", quote(name));
  if (function.source.empty() == function.lto_ir.empty()) {
    rules.refuse("{} needs either source or LTO-IR, but has {}", quote(name),
                 function.source.empty() ? "neither" : "both");
  }
  if (!is_utf8(function.source) || function.source.find('\0') != std::string::npos)
    rules.refuse("the source of {} is not UTF-8 text with no NUL", quote(name));
}

void check_against_others(const Rules& rules, const DeviceFunction& function, std::size_t operands) {
  const std::vector<CalledFunction> others = called_functions(rules.graph());
  std::size_t bytes = function.source.size() + function.lto_ir.size();
  for (const CalledFunction& other : others) {
    bytes += other.source.size() + other.lto_ir.size();
    if (other.name != function.name) continue;
    if (other.source != function.source || other.lto_ir != function.lto_ir)
      rules.refuse("{} is already the name of another function", quote(other.name));
    if (other.operands != operands)
      rules.refuse("{} has {} operands here, but {} in an earlier call", quote(other.name), operands,
                   other.operands);
    return;
  }
  if (others.size() == max_functions) rules.refuse("a graph calls at most {} functions", max_functions);
  if (bytes > max_function_bytes) {
    rules.refuse("with {}, the graph's functions are over the limit of {} KiB", quote(function.name),
                 max_function_bytes >> 10);
  }
}

}  // namespace

std::vector<CalledFunction> called_functions(const Dataflow& graph) {
  std::vector<CalledFunction> functions;
  for (const Node& node : graph.nodes) {
    const auto* call = std::get_if<CallOp>(&node.op);
    const auto is_same = [&](const CalledFunction& known) { return known.name == call->function.name; };
    if (call != nullptr && std::none_of(functions.begin(), functions.end(), is_same))
      functions.push_back({call->function, node.inputs.size()});
  }
  return functions;
}

Value Graph::call(const DeviceFunction& function, List<Value> operands) {
  Rules rules(*def_, "call");
  if (operands.empty() || operands.size() > max_function_operands)
    rules.refuse("takes 1 to {} operands, but has {}", max_function_operands, operands.size());
  check_definition(rules, function);
  check_against_others(rules, function, operands.size());

  std::vector<ValueId> inputs;
  for (const Value operand : operands) inputs.push_back(rules.operand(operand));
  return rules.add_node(CallOp{function}, inputs, {rules.broadcast(inputs)})[0];
}

}  // namespace kiln
