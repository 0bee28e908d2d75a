// Calls of users' device functions, and their definitions in a graph file.
#include "jit/graph/ops/function.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"
#include "jit/support/file.h"
#include "jit/support/hash.h"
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

std::string read_named_file(const JsonField& field, const std::optional<std::string>& graph_path) {
  const std::string& name = field.string();
  if (!graph_path) field.refuse("only a graph that is read from a file may name files; give the code inline");
  const std::string folder = name.starts_with('/') ? "" : graph_path->substr(0, graph_path->rfind('/') + 1);
  return field.attempt([&] { return read_file(folder + name, max_function_bytes); });
}

DeviceFunction read_function(const std::string& name, const JsonField& entry,
                             const std::optional<std::string>& graph_path) {
  const std::vector<std::string_view> forms{"source", "source_file", "lto_ir", "lto_ir_file"};
  entry.allow_keys(forms);
  const auto members = entry.members();
  if (members.size() != 1) entry.refuse("expected exactly one of {}", join(forms));
  const auto& [form, field] = members.front();

  DeviceFunction function{name};
  std::string& code = form.starts_with("source") ? function.source : function.lto_ir;
  if (form.ends_with("_file")) {
    code = read_named_file(field, graph_path);
  } else if (form == "source") {
    code = field.string();
  } else if (field.string().size() % 2 != 0 || !llvm::tryGetFromHex(field.string(), code)) {
    field.refuse("expected two hexadecimal digits for each byte");
  }
  if (code.size() > max_function_bytes)
    field.refuse("it is over the limit of {} KiB", max_function_bytes >> 10);
  return function;
}

// As quote() does, but with line ends that a person can read.
std::string quote_lines(llvm::StringRef text) {
  const std::string lines = join(llvm::split(text, '\n'), "\\n", [](llvm::StringRef line) {
    const std::string quoted = quote(line);
    return quoted.substr(1, quoted.size() - 2);
  });
  return '"' + lines + '"';
}

void read_called_function(OpEntry& entry, const JsonField& name) {
  if (entry.functions.empty()) name.refuse("the graph has no \"functions\"");
  std::vector<std::string_view> names;
  names.reserve(entry.functions.size());
  for (const DeviceFunction& function : entry.functions) names.push_back(function.name);
  entry.op = CallOp{entry.functions[name.choice(names)]};
}

std::vector<Value> build_call(Graph& graph, const OpEntry& entry) {
  return {graph.call(std::get<CallOp>(entry.op).function, entry.in)};
}

}  // namespace

std::vector<OpDefinition> function_ops() {
  const auto key = [](const Op& op) {
    const auto& [name, source, lto_ir] = std::get<CallOp>(op).function;
    return fmt::format("{} {}", name, hash_fields({source, lto_ir}).hex());
  };
  const auto write = [](const Op& op) { return quote(std::get<CallOp>(op).function.name); };
  return {{"call",
           CallOp{},
           0,
           "",
           {{"function", key, write, read_called_function, Attribute::required}},
           {},
           0,
           build_call}};
}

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

std::vector<DeviceFunction> read_functions(const JsonField& functions,
                                           const std::optional<std::string>& path) {
  const auto entries = functions.members();
  if (entries.size() > max_functions) functions.refuse("a graph has at most {}", max_functions);
  std::vector<DeviceFunction> result;
  result.reserve(entries.size());
  for (const auto& [name, entry] : entries) result.push_back(read_function(name, entry, path));
  return result;
}

std::vector<std::string> write_functions(const Dataflow& graph) {
  std::vector<std::string> entries;
  for (const CalledFunction& function : called_functions(graph)) {
    const std::string code = function.lto_ir.empty()
                                 ? fmt::format("\"source\": {}", quote_lines(function.source))
                                 : fmt::format("\"lto_ir\": \"{}\"", llvm::toHex(function.lto_ir, true));
    entries.push_back(fmt::format("{}: {{{}}}", quote(function.name), code));
  }
  return entries;
}

}  // namespace kiln
