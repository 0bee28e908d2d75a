// Reads a graph file, by making the calls on the builder that it stands for.
#include "jit/graph/json.h"

#include <map>

#include "jit/graph/json_field.h"
#include "jit/graph/op_forms.h"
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
    const OpForm& form = op_form(entry.at("op"));
    const JsonField op = entry.named(fmt::format("ops[{}] ({})", next_op_, form.name));
    std::vector<std::string_view> keys{"op", "in", "out"};
    keys.insert(keys.end(), form.attributes.begin(), form.attributes.end());
    op.allow_keys(keys);

    std::vector<Value> in;
    for (const JsonField& operand : op.at("in").items()) in.push_back(read_operand(op, operand));
    if (form.operand_count != 0 && in.size() != form.operand_count) {
      op.refuse("takes {}, but \"in\" lists {}", form.operands, in.size());
    }
    const std::vector<JsonField> out = op.at("out").items();
    const OpEntry read{
        op, in, functions_, [&](const JsonField& name) { return lookup(name, name.string()); },
        [&](std::size_t result) { return result < out.size() ? stored_dtype(out[result]) : std::nullopt; }};
    name_results(op, out, op.attempt([&] { return form.build(graph_, read); }, form.name));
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

}  // namespace kiln
