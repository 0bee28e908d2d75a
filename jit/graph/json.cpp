// Reads a graph file, by making the calls on the builder that it stands for, and writes one.
#include "jit/graph/json.h"

#include <algorithm>
#include <map>
#include <utility>

#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/function.h"
#include "jit/graph/problem.h"
#include "jit/support/file.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

std::vector<Size> read_sizes(const std::optional<JsonField>& field) {
  std::vector<Size> sizes;
  if (!field) return sizes;
  for (const JsonField& item : field->items()) {
    if (!item.is_string() && !item.is_number()) item.refuse_type("a whole number or a symbol");
    sizes.push_back(item.is_string() ? Size(item.string()) : Size(item.integer()));
  }
  return sizes;
}

int read_align(const JsonField& tensor) {
  const auto align = tensor.find("align");
  if (align && align->small_integer() == 0) align->refuse_type("a power of two");
  return align ? align->small_integer() : 0;
}

Constraints read_constraints(const JsonField& field) {
  field.allow_keys({"max_sms", "batch_invariant"});
  const auto max_sms = field.find("max_sms");
  return {max_sms ? max_sms->small_integer() : 0, field.flag("batch_invariant")};
}

const OpDefinition& definition_named(const JsonField& name) {
  std::vector<const OpDefinition*> definitions;
  std::vector<std::string_view> names;
  for (const OpDefinition& definition : op_definitions()) {
    if (definition.build == nullptr) continue;
    definitions.push_back(&definition);
    names.push_back(definition.name);
  }
  return *definitions[name.choice(names)];
}

class Reader {
 public:
  Graph read(const JsonField& file, const std::optional<std::string>& path) && {
    file.allow_keys({"name", "dims", "constraints", "functions", "inputs", "ops", "outputs"});
    if (const auto name = file.find("name")) graph_ = Graph(name->string());
    if (const auto constraints = file.find("constraints"))
      graph_.set_constraints(read_constraints(*constraints));
    for (const auto& [name, field] : file.at("inputs").members()) read_input(name, field);
    if (const auto functions = file.find("functions")) functions_ = read_functions(*functions, path);
    if (const auto ops = file.find("ops")) ops_ = ops->items();
    outputs_ = file.at("outputs").members();
    for (; next_op_ < ops_.size(); ++next_op_) read_op(ops_[next_op_]);
    for (const auto& [name, field] : outputs_) read_output(name, field);
    if (const auto dims = file.find("dims")) {
      for (const auto& [symbol, field] : dims->members())
        graph_.set_dims(symbol, field.is_number() ? std::vector{field.integer()} : field.integers());
    }
    canonicalize(GraphAccess::def(graph_));  // refuses a graph that is not whole
    return std::move(graph_);
  }

 private:
  void read_op(const JsonField& entry) {
    const OpDefinition& definition = definition_named(entry.at("op"));
    const JsonField op = entry.named(fmt::format("ops[{}] ({})", next_op_, definition.name));
    std::vector<std::string_view> keys{"op", "in", "out"};
    for (const Attribute& attribute : definition.attributes) {
      if (!attribute.name.empty()) keys.push_back(attribute.name);
    }
    for (const auto& [name, position] : definition.named_inputs) keys.push_back(name);
    if (definition.takes_shape) keys.emplace_back("shape");
    op.allow_keys(keys);

    std::vector<Value> in;
    const bool counts_operands = !definition.operands.empty();
    if (op.find("in") || !counts_operands || definition.operand_count > 0) {
      for (const JsonField& operand : op.at("in").items()) in.push_back(read_operand(op, operand));
    }
    if (counts_operands && in.size() != definition.operand_count) {
      op.refuse("takes {}, but \"in\" lists {}", definition.operands, in.size());
    }
    const std::vector<JsonField> out = op.at("out").items();
    OpEntry read{
        op,
        in,
        functions_,
        [&](const JsonField& name) { return lookup(name, name.string()); },
        [&](std::size_t result) { return result < out.size() ? stored_dtype(out[result]) : std::nullopt; },
        definition.prototype};
    if (definition.takes_shape) read.shape = read_sizes(op.at("shape"));
    for (const Attribute& attribute : definition.attributes) {
      if (attribute.presence == Attribute::required || op.find(attribute.name))
        attribute.read(read, op.at(attribute.name));
    }
    name_results(op, out, op.attempt([&] { return definition.build(graph_, read); }, definition.name));
  }

  void name_results(const JsonField& op, const std::vector<JsonField>& out,
                    const std::vector<Value>& results) {
    if (out.empty() || out.size() > results.size()) {
      op.refuse("has {} result{}, but \"out\" lists {}", results.size(), results.size() == 1 ? "" : "s",
                out.size());
    }
    for (std::size_t index = 0; index < out.size(); ++index) {
      if (out[index].is_null() && results.size() > 1) continue;
      const std::string& name = out[index].string();
      if (name.empty() || name.size() > max_name_bytes)
        out[index].refuse("a name has 1 to {} bytes", max_name_bytes);
      if (!values_.emplace(name, results[index]).second)
        op.refuse("{} is already the name of a tensor", quote(name));
    }
  }

  std::optional<DType> stored_dtype(const JsonField& result) const {
    for (const auto& [name, output] : outputs_) {
      const auto source = output.find("value");
      if (!result.is_string() || (source && !source->is_string())) continue;
      if (result.string() == (source ? source->string() : name)) return output.at("dtype").dtype();
    }
    return std::nullopt;
  }

  Value read_operand(const JsonField& user, const JsonField& operand) {
    if (operand.is_number())
      return user.attempt([&] { return graph_.constant(operand.number()); }, "constant");
    if (!operand.is_string()) operand.refuse_type("the name of a tensor, or a number");
    return lookup(user, operand.string());
  }

  Value lookup(const JsonField& user, const std::string& name) const {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    for (std::size_t later = next_op_; later < ops_.size(); ++later) {
      for (const JsonField& result : ops_[later].at("out").items()) {
        if (!result.is_string() || result.string() != name) continue;
        user.refuse("{} is read before ops[{}] computes it; list each op after those it reads from",
                    quote(name), later);
      }
    }
    std::vector<std::string_view> known;
    known.reserve(values_.size());
    for (const auto& entry : values_) known.emplace_back(entry.first);
    user.refuse("{} is not a tensor{}", quote(name.substr(0, max_name_bytes)), suggest(name, known));
  }

  void read_input(const std::string& name, const JsonField& entry) {
    const JsonField input = entry.named("input " + quote(name.substr(0, max_name_bytes)));
    input.allow_keys({"dtype", "shape", "stride", "align", "constant"});
    const DType dtype = input.at("dtype").dtype();
    const std::vector<Size> shape = read_sizes(input.at("shape"));
    const std::vector<Size> stride = read_sizes(input.find("stride"));
    const InputOptions options{read_align(input), input.flag("constant")};
    values_.emplace(name, graph_.input(name, dtype, shape, stride, options));
  }

  void read_output(const std::string& name, const JsonField& entry) {
    const JsonField output = entry.named("output " + quote(name.substr(0, max_name_bytes)));
    output.allow_keys({"dtype", "stride", "align", "alias", "value"});
    const auto source = output.find("value");
    const Value value = source ? read_operand(output, *source) : lookup(output, name);
    const DType dtype = output.at("dtype").dtype();
    const auto alias = output.find("alias");
    if (alias && alias->string().empty()) alias->refuse_type("the name of an input");
    graph_.output(name, value, dtype,
                  {read_sizes(output.find("stride")), read_align(output), alias ? alias->string() : ""});
  }

  Graph graph_;
  std::map<std::string, Value> values_;
  std::vector<DeviceFunction> functions_;
  std::vector<JsonField> ops_;
  std::vector<std::pair<std::string, JsonField>> outputs_;
  std::size_t next_op_ = 0;
};

Graph read_document(std::string_view text, std::string_view origin, const std::optional<std::string>& path) {
  try {
    return Reader().read(JsonField::parse(text), path);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(origin), error.what());
  }
}

std::string json_member(std::string_view key, std::string_view value) {
  return fmt::format(", \"{}\": {}", key, value);
}

std::string json_lines(const std::vector<std::string>& lines, std::string_view brackets) {
  if (lines.empty()) return std::string(brackets);
  return fmt::format("{}\n    {}\n  {}", brackets[0], join(lines, ",\n    "), brackets[1]);
}

// Lays a file out as a person would: one line for each tensor and op.
class Writer {
 public:
  explicit Writer(const GraphDef& graph) : graph_(graph), operands_(graph.values.size()) {
    for (const Node& node : graph.nodes) {
      if (const auto* constant = std::get_if<ConstantOp>(&node.op))
        operands_[node.outputs[0]] = json_number(constant->number);
    }
    for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
      std::string& operand = operands_[graph.tensors[index].value];
      if (operand.empty()) operand = quote(graph.tensor_names[index]);
    }
    int serial = 0;
    for (std::string& operand : operands_) {
      while (operand.empty()) {
        const std::string name = fmt::format("t{}", serial++);
        if (std::count(graph.tensor_names.begin(), graph.tensor_names.end(), name) == 0)
          operand = quote(name);
      }
    }
  }

  std::string write() const {
    std::vector<std::string> inputs, ops, outputs;
    for (int index = 0; index < std::ssize(graph_.tensors); ++index) {
      (graph_.tensors[index].is_output ? outputs : inputs).push_back(tensor(index));
    }
    for (const Node& node : graph_.nodes) {
      if (!std::holds_alternative<ConstantOp>(node.op)) ops.push_back(op(node));
    }
    const std::string dims = join(graph_.dims, ", ", [](const auto& entry) {
      return fmt::format("{}: [{}]", quote(entry.first), join(entry.second));
    });
    const std::vector<std::string> functions = write_functions(graph_);
    const std::string code =
        functions.empty() ? "" : fmt::format("  \"functions\": {},\n", json_lines(functions, "{}"));
    return fmt::format(
        "{{\n  \"name\": {},\n  \"dims\": {{{}}},\n{}  \"inputs\": {},\n  \"ops\": {},\n  \"outputs\": "
        "{}\n}}\n",
        quote(graph_.name), dims, constraints() + code, json_lines(inputs, "{}"), json_lines(ops, "[]"),
        json_lines(outputs, "{}"));
  }

 private:
  std::string constraints() const {
    const auto [max_sms, batch_invariant] = graph_.constraints;
    if (max_sms == 0 && !batch_invariant) return "";
    return fmt::format("  \"constraints\": {{\"max_sms\": {}, \"batch_invariant\": {}}},\n", max_sms,
                       batch_invariant);
  }

  std::string sizes(const std::vector<Expr>& list) const {
    const auto size = [&](const Expr& each) {
      // Only a reshape has any other extent, which it infers.
      return each.as_variable() ? quote(each.to_string(graph_.symbols))
                                : std::to_string(each.as_constant().value_or(-1));
    };
    return "[" + join(list, ", ", size) + "]";
  }

  std::string operands(List<ValueId> values) const {
    return "[" + join(values, ", ", [&](ValueId value) { return operands_[value]; }) + "]";
  }

  std::string tensor(int index) const {
    const TensorDef& def = graph_.tensors[index];
    const Shape& shape = graph_.shape_of(index);
    const std::string name = quote(graph_.tensor_names[index]);
    std::string text = fmt::format("{}: {{\"dtype\": \"{}\"", name, dtype_name(def.dtype));
    if (!def.is_output) text += json_member("shape", sizes(shape));
    if (def.strides != row_major_strides(shape)) text += json_member("stride", sizes(def.strides));
    if (graph_.declares_align[index]) text += json_member("align", std::to_string(def.align));
    if (def.constant) text += json_member("constant", "true");
    if (def.alias >= 0) text += json_member("alias", quote(graph_.tensor_names[def.alias]));
    if (operands_[def.value] != name) text += json_member("value", operands_[def.value]);
    return text + "}";
  }

  std::string op(const Node& node) const {
    const OpDefinition& definition = definition_of(node.op);
    std::string attributes;
    if (definition.takes_shape)
      attributes = json_member("shape", sizes(graph_.values[node.outputs[0]].shape));
    for (const Attribute& attribute : definition.attributes) {
      const std::string value = attribute.name.empty() ? "" : attribute.write(node.op);
      if (!value.empty()) attributes += json_member(attribute.name, value);
    }
    std::vector<ValueId> listed = node.inputs;
    for (const auto& [name, position] : definition.named_inputs) {
      const ValueId input = std::exchange(listed[position], no_value);
      if (input != no_value) attributes += json_member(name, operands_[input]);
    }
    std::erase(listed, no_value);
    return fmt::format("{{\"op\": \"{}\", \"in\": {}, \"out\": {}{}}}", definition.name, operands(listed),
                       operands(node.outputs), attributes);
  }

  const GraphDef& graph_;
  std::vector<std::string> operands_;  // for each value, how the file refers to it
};

}  // namespace

Graph graph_in_file(std::string_view text, const std::string& path) {
  return read_document(text, path, path);
}

Graph Graph::from_json(std::string_view text, std::string_view origin) {
  return read_document(text, origin, {});
}

Graph Graph::from_file(const std::string& path) {
  return graph_in_file(read_file(path, max_json_bytes), path);
}

std::string Graph::to_json() const { return Writer(*def_).write(); }

}  // namespace kiln
