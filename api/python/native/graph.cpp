// kiln.Graph.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "api/python/native/bindings.h"
#include "jit/graph/graph_def.h"
#include "jit/support/format.h"

namespace kiln::python {
namespace {

using Sizes = std::vector<std::variant<std::int64_t, std::string>>;

std::vector<Size> to_sizes(const Sizes& items) {
  std::vector<Size> sizes;
  sizes.reserve(items.size());
  for (const auto& item : items)
    sizes.push_back(std::visit([](const auto& size) { return Size(size); }, item));
  return sizes;
}

// The dtypes of PyTorch and NumPy print as names that parse_dtype knows.
DType to_dtype(nb::handle dtype) { return parse_dtype(nb::str(dtype).c_str()); }

Value input(Graph& graph, std::string_view name, nb::handle dtype, const Sizes& shape, const Sizes& stride,
            int align, bool constant) {
  return graph.input(name, to_dtype(dtype), to_sizes(shape), to_sizes(stride), {align, constant});
}

void output(Graph& graph, std::string_view name, Value value, nb::handle dtype, const Sizes& stride,
            int align, const std::optional<std::string>& alias) {
  graph.output(name, value, to_dtype(dtype), {to_sizes(stride), align, alias.value_or("")});
}

Value call(Graph& graph, const std::string& name, const std::vector<Value>& operands,
           const std::string& source, const nb::bytes& lto_ir) {
  return graph.call({name, source, {lto_ir.c_str(), lto_ir.size()}}, operands);
}

Value matmul(Graph& graph, Value a, Value b, std::string_view precision) {
  return graph.matmul(a, b, static_cast<Precision>(choose("precision", precision, {"f32", "tf32"})));
}

Value reduce(Graph& graph, Value x, std::string_view kind, const std::vector<int>& axes, bool keepdims) {
  return graph.reduce(x, static_cast<Reduction>(choose("kind", kind, {"sum", "max", "amax", "min", "mean"})),
                      axes, keepdims);
}

Value dequantize(Graph& graph, Value data, Value scales, const std::vector<std::int64_t>& block,
                 std::string_view layout) {
  return graph.dequantize(data, scales, block,
                          static_cast<ScaleLayout>(choose("layout", layout, {"linear", "swizzled"})));
}

std::pair<Value, Value> add_quantize(Graph& graph, Value x, const std::vector<std::int64_t>& block,
                                     nb::handle dtype, nb::handle scale_dtype) {
  const Quantized result = graph.quantize(x, block, to_dtype(dtype), to_dtype(scale_dtype));
  return {result.data, result.scales};
}

Value score_index(Graph& graph, std::string_view axis) {
  return graph.score_index(
      static_cast<ScoreIndex>(choose("axis", axis, {"batch", "head", "query", "key", "diagonal"})));
}

// The keywords that sdpa and sdpa_backward share.
AttentionOptions attention_options(const nb::kwargs& keywords) {
  nb::dict unread;
  unread.update(keywords);
  const auto read = [&]<class Type>(std::string_view name, Type otherwise) {
    const nb::str key(name.data(), name.size());
    if (!unread.contains(key)) return otherwise;
    const nb::object value = unread.attr("pop")(key);
    if (nb::try_cast(value, otherwise)) return otherwise;
    throw nb::type_error(fmt::format("{}: it cannot be a {}", name, nb::inst_name(value).c_str()).c_str());
  };
  const auto [left, right] = read("window", std::pair<std::int64_t, std::int64_t>(-1, -1));
  AttentionOptions options{.causal = to_causal(read("causal", std::optional<std::string>())),
                           .window_left = left,
                           .window_right = right,
                           .scale = read("scale", std::optional<double>()),
                           .softcap = read("softcap", 0.0),
                           .lse_base2 = read("lse_base2", false),
                           .dropout = read("dropout", 0.0)};
  for (const AttentionSideInput& side : attention_side_inputs)
    options.*side.option = read(side.name, std::optional<Value>());
  if (!unread.empty())
    throw nb::type_error(
        fmt::format("{}: attention has no such keyword", nb::str(unread.keys()[0]).c_str()).c_str());
  return options;
}

std::tuple<Value, Value, Value> sdpa(Graph& graph, Value q, Value k, Value v, const nb::kwargs& keywords) {
  const AttentionResult result = graph.sdpa(q, k, v, attention_options(keywords));
  return {result.o, result.lse, result.probability_amax};
}

nb::tuple sdpa_backward(Graph& graph, Value q, Value k, Value v, Value o, Value d_o, Value lse,
                        bool deterministic, const nb::kwargs& keywords) {
  const auto [dq, dk, dv, dsinks, dbias] =
      graph.sdpa_backward(q, k, v, o, d_o, lse, attention_options(keywords), deterministic);
  return dbias ? nb::make_tuple(dq, dk, dv, dsinks, *dbias) : nb::make_tuple(dq, dk, dv, dsinks);
}

std::pair<Value, Value> sdpa_merge(Graph& graph, std::pair<Value, Value> a, std::pair<Value, Value> b,
                                   bool lse_base2) {
  const MergedAttention merged = graph.sdpa_merge({a.first, a.second}, {b.first, b.second}, lse_base2);
  return {merged.o, merged.lse};
}

}  // namespace

void bind_graph(nb::module_& module) {
  const nb::class_<Value> value(module, "Value");
  const auto none = nb::none();

  nb::class_<Graph>(module, "Graph")
      .def(nb::init<std::string>(), "name"_a = "graph")
      .def_static("from_json", &Graph::from_json, "text"_a, "origin"_a = "graph")
      .def_static(
          "from_file", [](nb::handle path) { return Graph::from_file(to_path(path)); }, "path"_a)
      .def("to_json", &Graph::to_json)
      .def_prop_ro("name", &Graph::name)
      .def_prop_ro("tensor_names", &Graph::tensor_names)
      .def_prop_ro("dims", &Graph::dims)
      .def("set_dims", &Graph::set_dims, "symbol"_a, "values"_a)
      .def(
          "set_constraints",
          [](Graph& graph, int max_sms, bool batch_invariant) {
            graph.set_constraints({max_sms, batch_invariant});
          },
          nb::kw_only(), "max_sms"_a = 0, "batch_invariant"_a = false)
      .def("input", input, "name"_a, "dtype"_a, "shape"_a, "stride"_a = nb::tuple(), nb::kw_only(),
           "align"_a = 0, "constant"_a = false)
      .def("output", output, "name"_a, "value"_a, "dtype"_a, "stride"_a = nb::tuple(), nb::kw_only(),
           "align"_a = 0, "alias"_a = none)
      .def("constant", &Graph::constant, "number"_a)
      .def(
          "iota",
          [](Graph& graph, const Sizes& shape, int axis) { return graph.iota(to_sizes(shape), axis); },
          "shape"_a, "axis"_a)
      .def(
          "reshape",
          [](Graph& graph, Value x, const Sizes& shape) { return graph.reshape(x, to_sizes(shape)); }, "x"_a,
          "shape"_a)
      .def(
          "transpose",
          [](Graph& graph, Value x, const std::vector<int>& axes) { return graph.transpose(x, axes); }, "x"_a,
          "axes"_a)
      .def("slice", &Graph::slice, "x"_a, "axis"_a, "start"_a = 0, "stop"_a = INT64_MAX, "step"_a = 1)
      .def(
          "concat",
          [](Graph& graph, const std::vector<Value>& parts, int axis) { return graph.concat(parts, axis); },
          "parts"_a, "axis"_a)
      .def("gather", &Graph::gather, "x"_a, "indices"_a, "axis"_a)
      .def("scatter", &Graph::scatter, "x"_a, "indices"_a, "updates"_a, "axis"_a)
      .def("matmul", matmul, "a"_a, "b"_a, nb::kw_only(), "precision"_a = "f32")
      .def("grouped_matmul", &Graph::grouped_matmul, "a"_a, "b"_a, "offsets"_a, "bias"_a = none)
      .def("dequantize", dequantize, "data"_a, "scales"_a, "block"_a = nb::tuple(), "layout"_a = "linear")
      .def("quantize", add_quantize, "x"_a, "block"_a, "dtype"_a, "scale_dtype"_a)
      .def(
          "pointwise",
          [](Graph& graph, std::string_view op, const std::vector<Value>& operands) {
            return graph.pointwise(op, operands);
          },
          "op"_a, "operands"_a)
      .def_prop_ro("symbols", [](const Graph& graph) { return GraphAccess::def(graph).symbols; })
      .def("add", &Graph::add, "a"_a, "b"_a)
      .def("sub", &Graph::sub, "a"_a, "b"_a)
      .def("mul", &Graph::mul, "a"_a, "b"_a)
      .def("div", &Graph::div, "a"_a, "b"_a)
      .def("relu", &Graph::relu, "x"_a)
      .def("gelu", &Graph::gelu, "x"_a)
      .def("silu", &Graph::silu, "x"_a)
      .def("select", &Graph::select, "condition"_a, "a"_a, "b"_a)
      .def(
          "cast", [](Graph& graph, Value x, nb::handle dtype) { return graph.cast(x, to_dtype(dtype)); },
          "x"_a, "dtype"_a)
      .def("call", call, "name"_a, "operands"_a, nb::kw_only(), "source"_a = "", "lto_ir"_a = nb::bytes(""))
      .def("reduce", reduce, "x"_a, "kind"_a, "axes"_a = nb::tuple(), nb::kw_only(), "keepdims"_a = false)
      .def("score", &Graph::score)
      .def("score_index", score_index, "axis"_a)
      .def("sdpa", sdpa, "q"_a, "k"_a, "v"_a, "options"_a)
      .def("sdpa_backward", sdpa_backward, "q"_a, "k"_a, "v"_a, "o"_a, "do"_a, "lse"_a, nb::kw_only(),
           "deterministic"_a = false, "options"_a)
      .def("sdpa_merge", sdpa_merge, "a"_a, "b"_a, nb::kw_only(), "lse_base2"_a = false);
}

}  // namespace kiln::python
