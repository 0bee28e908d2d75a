// Graphs of GEMMs with scaled operands or groups.
#include "test/support/scaled_gemms.h"

#include <vector>

#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln::test {
namespace {

using Form = GroupedMatmulOp::Form;

std::string describe(const FactorSpec& factor) {
  std::string text = fmt::format("{}{}", dtype_name(factor.dtype), factor.transposed ? " transposed" : "");
  if (!factor.scales) return text;
  const ScaleSpec& scales = *factor.scales;
  return text + fmt::format(" by {} {}x{}{}{}", dtype_name(scales.dtype), scales.outer, scales.k,
                            scales.outer_major ? " outer-major" : "",
                            scales.layout == ScaleLayout::swizzled ? " swizzled" : "");
}

// Declares one side's tensors, which are [groups, outer, k] for a and [groups, k, outer] for b.
struct Side {
  Value matrix(const std::string& name, DType dtype, std::int64_t lines, std::int64_t steps, bool transposed,
               std::int64_t pitch_multiple) const {
    const std::int64_t pitch = round_up(transposed ? lines : steps, pitch_multiple);
    return graph.input(
        name, dtype, in_order<Size>(groups, lines, steps),
        in_order<Size>(pitch * (transposed ? steps : lines), transposed ? 1 : pitch, transposed ? pitch : 1));
  }

  Value factor(const std::string& name, const FactorSpec& spec) const {
    const Value data = matrix(name, spec.dtype, outer, k, spec.transposed, 128 / dtype_bits(spec.dtype));
    if (!spec.scales) return data;
    const ScaleSpec& scales = *spec.scales;
    const std::int64_t lines = scales.outer == 0 ? 1 : ceil_div(outer, scales.outer);
    const std::int64_t steps = scales.k == 0 ? 1 : ceil_div(k, scales.k);
    std::vector<Size> tiles{ceil_div(lines, 128), ceil_div(steps, 4), 512};
    if (groups > 0) tiles.insert(tiles.begin(), groups);
    return graph.dequantize(data,
                            scales.layout == ScaleLayout::swizzled
                                ? graph.input(name + "_scales", scales.dtype, tiles)
                                : matrix(name + "_scales", scales.dtype, lines, steps, scales.outer_major, 1),
                            in_order<std::int64_t>(1, scales.outer, scales.k), scales.layout);
  }

  template <class T>
  std::vector<T> in_order(std::int64_t of_groups, std::int64_t of_outer, std::int64_t of_k) const {
    std::vector<T> sizes{of_groups, is_left ? of_outer : of_k, is_left ? of_k : of_outer};
    if (groups == 0) sizes.erase(sizes.begin());
    return sizes;
  }

  Graph& graph;
  bool is_left;
  std::int64_t groups;  // 0: it has no such axis
  std::int64_t outer, k;
};

}  // namespace

Graph scaled_graph(const ScaledSpec& spec) {
  Graph graph(fmt::format(
      "{}x{}x{} {} times {}{}{}", spec.m, spec.n, spec.k, describe(spec.a), describe(spec.b),
      spec.form ? fmt::format(" in {} groups of form {}", spec.groups, static_cast<int>(*spec.form)) : "",
      spec.dual ? " twice" : ""));
  const Side left{graph, true, spec.form == Form::masked_rows ? spec.groups : 0, spec.m, spec.k};
  const Side right{graph, false, spec.form && spec.form != Form::packed_k ? spec.groups : 0, spec.n, spec.k};
  const Value a = left.factor("a", spec.a);
  std::optional<Value> offsets;
  if (spec.form)
    offsets = graph.input("offsets", DType::i32, {spec.groups + (spec.form == Form::masked_rows ? 0 : 1)});
  const auto gemm = [&](const std::string& name) {
    const Value b = right.factor(name, spec.b);
    if (!offsets) return graph.matmul(a, b);
    if (!spec.bias) return graph.grouped_matmul(a, b, *offsets);
    return graph.grouped_matmul(a, b, *offsets,
                                graph.input(name + "_bias", DType::bf16, {spec.groups, spec.n}));
  };
  Value result = gemm("b");
  if (spec.dual) {
    const Value gate = graph.silu(result);
    result = graph.mul(gate, gemm("dual"));
  }
  graph.output("c", spec.epilogue ? spec.epilogue(graph, result) : result, spec.result);
  return graph;
}

}  // namespace kiln::test
