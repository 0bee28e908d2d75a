// Reads a graph file, by making the calls on the builder that it stands for.
#include <algorithm>
#include <map>

#include "jit/graph/function_json.h"
#include "jit/graph/json_field.h"
#include "jit/graph/problem.h"
#include "jit/support/file.h"
#include "jit/support/suggest.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Values = std::vector<Value>;

DType read_dtype(const JsonField& field) {
  const std::string& name = field.string();
  return field.attempt([&] { return parse_dtype(name); });
}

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

bool read_lse_base2(const JsonField& op) {
  const auto base = op.find("lse_base");
  if (!base || (base->is_string() && base->string() == "e")) return false;
  if (!base->is_number() || base->number() != 2) base->refuse_type("\"e\" or 2");
  return true;
}

std::vector<std::int64_t> read_integers(const std::vector<JsonField>& items) {
  std::vector<std::int64_t> numbers;
  numbers.reserve(items.size());
  for (const JsonField& item : items) numbers.push_back(item.integer());
  return numbers;
}

Constraints read_constraints(const JsonField& field) {
  field.allow_keys({"max_sms", "batch_invariant"});
  const auto max_sms = field.find("max_sms"), invariant = field.find("batch_invariant");
  return {max_sms ? max_sms->small_integer() : 0, invariant && invariant->boolean()};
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
      for (const auto& [symbol, field] : dims->members()) read_dims(symbol, field);
    }
    canonicalize(GraphAccess::def(graph_));
    return std::move(graph_);
  }

 private:
  struct OpForm {
    std::string_view name;
    std::string_view operands;  // for the error; the builder counts those of pointwise ops
    std::size_t operand_count;
    std::vector<std::string_view> attributes;
    Values (Reader::*build)(const JsonField& op, const Values& in);
  };

  static const std::vector<OpForm>& op_forms() {
    static const std::vector<OpForm> forms = [] {
      std::vector<std::string_view> attention{"causal", "window", "scale", "softcap", "lse_base"};
      attention.insert(attention.end(), attention_input_names.begin() + AttentionOp::cu_seqlens_q,
                       attention_input_names.end());
      std::vector<std::string_view> backward = attention;
      backward.emplace_back("deterministic");
      std::vector<OpForm> all{
          {"matmul", "a and b", 2, {}, &Reader::matmul},
          {"grouped_matmul", "a, b and offsets", 3, {"bias"}, &Reader::grouped_matmul},
          {"dequantize", "data and scales", 2, {"block", "layout"}, &Reader::dequantize},
          {"quantize", "one operand", 1, {"block", "dtype", "scale_dtype"}, &Reader::quantize},
          {"cast", "one operand", 1, {"dtype"}, &Reader::cast},
          {"call", "", 0, {"function"}, &Reader::call},
          {"reduce", "one operand", 1, {"kind", "axes"}, &Reader::reduce},
          {"sdpa", "q, k and v", 3, attention, &Reader::sdpa},
          {"sdpa_backward", "q, k, v, o, do and lse", 6, backward, &Reader::sdpa_backward},
          {"sdpa_merge", "o_a, lse_a, o_b and lse_b", 4, {"lse_base"}, &Reader::sdpa_merge},
      };
      for (const std::string_view name : pointwise_names())
        all.push_back({name, "", 0, {}, &Reader::pointwise});
      return all;
    }();
    return forms;
  }

  // Calls the builder on behalf of an op.
  template <class Step>
  static auto build(const JsonField& op, Step step) {
    return op.attempt(step, op.at("op").string());
  }

  Values pointwise(const JsonField& op, const Values& in) {
    return {build(op, [&] { return graph_.pointwise(op.at("op").string(), in); })};
  }

  Values matmul(const JsonField& op, const Values& in) {
    return {build(op, [&] { return graph_.matmul(in[0], in[1]); })};
  }

  Values grouped_matmul(const JsonField& op, const Values& in) {
    const auto name = op.find("bias");
    const std::optional<Value> bias = name ? std::optional(lookup(*name, name->string())) : std::nullopt;
    return {build(op, [&] { return graph_.grouped_matmul(in[0], in[1], in[2], bias); })};
  }

  Values dequantize(const JsonField& op, const Values& in) {
    const auto extents = op.find("block"), name = op.find("layout");
    const auto block = extents ? read_integers(extents->items()) : std::vector<std::int64_t>();
    const auto layout = static_cast<ScaleLayout>(name ? name->choice({"linear", "swizzled"}) : 0);
    return {build(op, [&] { return graph_.dequantize(in[0], in[1], block, layout); })};
  }

  Values quantize(const JsonField& op, const Values& in) {
    const std::vector<std::int64_t> block = read_integers(op.at("block").items());
    const DType dtype = result_dtype(op, QuantizeOp::data, "dtype");
    const DType scale_dtype = result_dtype(op, QuantizeOp::scales, "scale_dtype");
    const Quantized result = build(op, [&] { return graph_.quantize(in[0], block, dtype, scale_dtype); });
    return {result.data, result.scales};
  }

  // From the attribute `key`, or else from the output that stores the result.
  DType result_dtype(const JsonField& op, std::size_t result, std::string_view key) const {
    if (const auto field = op.find(key)) return read_dtype(*field);
    const std::vector<JsonField> out = op.at("out").items();
    for (const auto& [name, output] : outputs_) {
      const auto source = output.find("value");
      if (result >= out.size() || !out[result].is_string() || (source && !source->is_string())) continue;
      if (out[result].string() == (source ? source->string() : name)) return read_dtype(output.at("dtype"));
    }
    op.refuse("needs {}, as no output stores that result", quote(key));
  }

  Values cast(const JsonField& op, const Values& in) {
    const DType dtype = read_dtype(op.at("dtype"));
    return {build(op, [&] { return graph_.cast(in[0], dtype); })};
  }

  Values call(const JsonField& op, const Values& in) {
    std::vector<std::string_view> names;
    names.reserve(functions_.size());
    for (const DeviceFunction& function : functions_) names.push_back(function.name);
    const JsonField name = op.at("function");
    if (names.empty()) name.refuse("the graph has no \"functions\"");
    const DeviceFunction& function = functions_[name.choice(names)];
    return {build(op, [&] { return graph_.call(function, in); })};
  }

  Values reduce(const JsonField& op, const Values& in) {
    const auto kind = static_cast<Reduction>(op.at("kind").choice(reduction_names()));
    std::vector<int> axes;
    if (const auto field = op.find("axes")) {
      for (const JsonField& axis : field->items()) axes.push_back(axis.small_integer());
      if (axes.empty()) field->refuse("the list is empty; leave it out to reduce over all axes");
    }
    return {build(op, [&] { return graph_.reduce(in[0], kind, axes); })};
  }

  AttentionOptions read_attention_options(const JsonField& op) const {
    AttentionOptions options{.lse_base2 = read_lse_base2(op)};
    if (const auto causal = op.find("causal")) {
      options.causal = static_cast<Causal>(causal->choice({"none", "top_left", "bottom_right"}));
    }
    if (const auto window = op.find("window")) {
      const std::vector<JsonField> sides = window->items();
      if (sides.size() != 2) window->refuse("expected [left, right], where -1 is unbounded");
      options.window_left = sides[0].integer();
      options.window_right = sides[1].integer();
    }
    if (const auto scale = op.find("scale")) options.scale = scale->number();
    if (const auto softcap = op.find("softcap")) options.softcap = softcap->number();
    for (std::size_t side = 0; side < attention_side_inputs.size(); ++side) {
      const auto name = op.find(attention_input_names[AttentionOp::cu_seqlens_q + side]);
      if (name) options.*attention_side_inputs[side] = lookup(*name, name->string());
    }
    return options;
  }

  Values sdpa(const JsonField& op, const Values& in) {
    const AttentionOptions options = read_attention_options(op);
    const AttentionResult result = build(op, [&] { return graph_.sdpa(in[0], in[1], in[2], options); });
    return {result.o, result.lse, result.probability_amax};
  }

  Values sdpa_backward(const JsonField& op, const Values& in) {
    const AttentionOptions options = read_attention_options(op);
    const auto field = op.find("deterministic");
    const bool deterministic = field && field->boolean();
    const AttentionGradients result = build(op, [&] {
      return graph_.sdpa_backward(in[0], in[1], in[2], in[3], in[4], in[5], options, deterministic);
    });
    return {result.dq, result.dk, result.dv, result.dsinks};
  }

  Values sdpa_merge(const JsonField& op, const Values& in) {
    const bool base2 = read_lse_base2(op);
    const MergedAttention result = build(op, [&] {
      return graph_.sdpa_merge({in[0], in[1]}, {in[2], in[3]}, base2);
    });
    return {result.o, result.lse};
  }

  void read_op(const JsonField& entry) {
    std::vector<std::string_view> names;
    for (const OpForm& form : op_forms()) names.push_back(form.name);
    const OpForm& form = op_forms()[entry.at("op").choice(names)];
    const JsonField op = entry.named(fmt::format("ops[{}] ({})", next_op_, form.name));
    std::vector<std::string_view> keys{"op", "in", "out"};
    keys.insert(keys.end(), form.attributes.begin(), form.attributes.end());
    op.allow_keys(keys);

    Values in;
    for (const JsonField& operand : op.at("in").items()) in.push_back(read_operand(op, operand));
    if (form.operand_count != 0 && in.size() != form.operand_count) {
      op.refuse("takes {}, but \"in\" lists {}", form.operands, in.size());
    }
    const std::vector<JsonField> out = op.at("out").items();
    const Values results = (this->*form.build)(op, in);
    if (out.empty() || out.size() > results.size()) {
      op.refuse("has {} result{}, but \"out\" lists {}", results.size(), results.size() == 1 ? "" : "s",
                out.size());
    }
    for (std::size_t index = 0; index < out.size(); ++index) {
      if (out[index].is_null() && results.size() > 1) continue;
      if (!values_.emplace(out[index].string(), results[index]).second) {
        op.refuse("{} is already the name of a tensor", quote(out[index].string()));
      }
      if (out[index].string().empty() || out[index].string().size() > max_name_bytes) {
        out[index].refuse("a name has 1 to {} bytes", max_name_bytes);
      }
    }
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
    const DType dtype = read_dtype(input.at("dtype"));
    const std::vector<Size> shape = read_sizes(input.at("shape"));
    const std::vector<Size> stride = read_sizes(input.find("stride"));
    const auto constant = input.find("constant");
    const InputOptions options{read_align(input), constant && constant->boolean()};
    values_.emplace(name, graph_.input(name, dtype, shape, stride, options));
  }

  void read_output(const std::string& name, const JsonField& entry) {
    const JsonField output = entry.named("output " + quote(name.substr(0, max_name_bytes)));
    output.allow_keys({"dtype", "stride", "align", "alias", "value"});
    const auto source = output.find("value");
    const Value value = source ? read_operand(output, *source) : lookup(output, name);
    const DType dtype = read_dtype(output.at("dtype"));
    const auto alias = output.find("alias");
    if (alias && alias->string().empty()) alias->refuse_type("the name of an input");
    graph_.output(name, value, dtype,
                  {read_sizes(output.find("stride")), read_align(output), alias ? alias->string() : ""});
  }

  void read_dims(const std::string& symbol, const JsonField& field) {
    graph_.set_dims(symbol, read_integers(field.is_number() ? std::vector{field} : field.items()));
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
