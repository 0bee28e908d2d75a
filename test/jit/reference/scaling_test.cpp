// Scaled, quantised and grouped ops: the reference's values, its bounds, and the inputs made for them.
#include <algorithm>
#include <cmath>

#include "test/jit/reference/plain.h"

namespace kiln {
namespace {

using enum DType;

TEST_CASE("e2m1 has its even elements in the low nibbles, and a stray nibble is found") {
  Graph graph;
  const Value data = graph.input("data", e2m1, {4, 2}, {1, 6});
  graph.output("y", graph.dequantize(data, graph.input("scales", e8m0, {2, 2}), {2, 1}), f32);
  CpuTrial trial(graph, {.inputs = {{"data", {0.5, 1, -6, 1.5, 3, 2, 4, 0}}, {"scales", {1, 2, 0.25, 8}}}});
  reference::u8* bytes = trial.tensors.array("data").data;
  CHECK(std::vector<int>(bytes, bytes + 5) == std::vector{0xf1, 0x65, 0xff, 0x32, 0x04});
  check_passes(trial.judge("y", {0.5, 2, -6, 3, 0.75, 16, 1, 0}));
  bytes[3] = 0x12;
  CHECK(trial.tensors.verify().message == "data[1, 1] is 0.5, but it is an input and was 1.5");
}

TEST_CASE("swizzled scales lie in tiles of 128 lines by 4 blocks") {
  constexpr int lines = 130, k = 10;
  Graph graph;
  const Value data = graph.input("data", e4m3, {k, lines});
  const Value scales = graph.input("scales", f32, {2, 2, 512});
  graph.output("y", graph.dequantize(data, scales, {2, 1}, ScaleLayout::swizzled), f32);
  Numbers places(2048);
  for (std::size_t i = 0; i < places.size(); ++i) places[i] = i;
  const Numbers y = CpuTrial(graph, {.inputs = {{"data", {1}}, {"scales", places}}}).expected();
  const auto place = [&](int line, int block) { return y[2 * block * lines + line]; };
  CHECK(Numbers{place(0, 3), place(1, 0), place(32, 0), place(127, 3), place(0, 4), place(129, 1)} ==
        Numbers{3, 16, 4, 511, 512, 1041});
}

TEST_CASE("a block-scaled GEMM passes with promoted FP8 sums, and not with a neighbour's scale") {
  constexpr int m = 6, n = 5, k = 384;
  Graph graph;
  const Value a =
      graph.dequantize(graph.input("a", e4m3, {m, k}), graph.input("a_scale", f32, {m, 3}), {1, 128});
  const Value b =
      graph.dequantize(graph.input("b", e5m2, {k, n}), graph.input("b_scale", f32, {3, 1}), {128, 128});
  graph.output("c", graph.matmul(a, b), f32);
  CpuTrial trial(graph);
  const Numbers left = trial.get("a"), right = trial.get("b"), b_scale = trial.get("b_scale");
  const auto gemm = [&](const Numbers& a_scale) {
    Numbers c(m * n);
    for (int index = 0; index < 3 * m * n; ++index) {
      const int row = index / 3 / n, column = index / 3 % n, first = index % 3 * 128;
      std::vector<float> x(128), w(128);
      for (int i = 0; i < 128; ++i) x[i] = left[row * k + first + i], w[i] = right[(first + i) * n + column];
      c[index / 3] += plain_dot(e4m3, x, w) * a_scale[row * 3 + index % 3] * b_scale[index % 3];
    }
    return c;
  };
  Numbers a_scale = trial.get("a_scale");
  CHECK(*std::min_element(a_scale.begin(), a_scale.end()) > 0.1);
  check_passes(trial.judge("c", gemm(a_scale)));
  std::swap(a_scale[0], a_scale[1]);
  CHECK_FALSE(trial.judge("c", gemm(a_scale)).passed);
}

TEST_CASE("a scaled operand may be rounded only where a kernel has to widen it") {
  // The scale is 1 in bf16.
  constexpr double scale = 1 + 0x1p-8 - 0x1p-12;
  const auto bound = [](DType other, int block, DType scale_dtype) {
    Graph graph;
    const Value a = graph.input("a", other, {1, 256});
    const Value b = graph.dequantize(graph.input("b", e4m3, {256, 1}),
                                     graph.input("scale", scale_dtype, {256 / block, 1}), {block, 1});
    graph.output("c", graph.matmul(a, b), f32);
    Numbers one_hot(256);
    one_hot[0] = 1;
    CpuTrial trial(graph, {.inputs = {{"a", one_hot}, {"b", {1}}, {"scale", {scale}}}});
    return reference::read(trial.cpu, trial.tensors.expected()[0])[0].error;
  };
  CHECK(bound(bf16, 128, f32) > scale - 1);
  CHECK(bound(bf16, 32, e8m0) < 1e-4);
  CHECK(bound(e4m3, 32, f32) - bound(e4m3, 128, f32) > scale - 1);
}

Graph quantizer(DType scale_dtype, bool inexact = false) {
  Graph graph;
  Value x = graph.input("x", f32, {2, 3});
  if (inexact) x = graph.mul(x, graph.constant(1));
  const Quantized result = graph.quantize(x, {1, 2}, e4m3, scale_dtype);
  graph.output("data", result.data, e4m3);
  graph.output("scales", result.scales, scale_dtype);
  return graph;
}

TEST_CASE("a scale is the block's amax over 448, rounded up in e8m0 and never 0") {
  const TrialOptions given{.inputs = {{"x", {-896, 34, 449, 0, 0, 7}}}};
  CpuTrial powers(quantizer(e8m0), given);
  check_close(powers.expected(0), {-448, 16, 224, 0, 0, 448});
  CHECK(powers.expected(1) == Numbers{2, 2, 0x1p-127, 0x1p-6});
  powers.put("scales", powers.expected(1));
  check_passes(powers.judge("data", powers.expected(0)));
  CHECK_FALSE(powers.judge("data", {-448, 18, 224, 0, 0, 448}).passed);
  powers.put("data", powers.expected(0));
  CHECK_FALSE(powers.judge("scales", {2, 1, 0x1p-127, 0x1p-6}).passed);

  CpuTrial floats(quantizer(f32), given);
  floats.put("data", {-448, 18, 448, 0, 0, 448});
  check_passes(floats.judge("scales", {2, 449.0 / 448, 0x1p-126, 0x1p-6}));
  CHECK_FALSE(floats.judge("scales", {2, 449.0 / 448, 0, 0x1p-6}).passed);
}

TEST_CASE("a scale on a rounding edge may fall on either side") {
  CpuTrial trial(quantizer(e8m0, true), {.inputs = {{"x", {448, 8, 300, 300, 300, 300}}}});
  for (const double scale : {1, 2}) {
    trial.put("scales", {scale, 1, 1, 1});
    check_passes(trial.judge("data", {448 / scale, 8 / scale, 288, 288, 288, 288}));
  }
  CHECK_FALSE(trial.judge("scales", {4, 1, 1, 1}).passed);
  CHECK_FALSE(trial.judge("scales", {2, 2, 1, 1}).passed);
}

Graph grouped(List<Size> a, List<Size> b, int entries, bool has_bias = false) {
  Graph graph;
  const Value left = graph.input("a", bf16, a), right = graph.input("b", bf16, b);
  const Value offsets = graph.input("offsets", i32, {entries});
  const auto bias = has_bias ? std::optional(graph.input("bias", f32, {3, 1})) : std::nullopt;
  graph.output("c", graph.grouped_matmul(left, right, offsets, bias), f32);
  return graph;
}

TEST_CASE("each form of a grouped GEMM, with offsets that fall or pass the end") {
  const auto packed = [](const Numbers& offsets) {
    const TrialOptions given{
        .inputs = {{"a", {1, 2, 3, 4}}, {"b", {10, 20, 30}}, {"bias", {1, 2, 3}}, {"offsets", offsets}}};
    return CpuTrial(grouped({4, 1}, {3, 1, 1}, 4, true), given).expected();
  };
  check_close(packed({1, 2, 2, 3}), {0, 21, 93, 0});
  check_close(packed({-5, 2, 1, 99}), {11, 21, 93, 123});

  const TrialOptions counts{
      .inputs = {{"a", {1, 2, 3, 4, 5, 6}}, {"b", {10, 20, 30}}, {"offsets", {9, -1, 1}}}};
  check_close(CpuTrial(grouped({3, 2, 1}, {3, 1, 1}, 3), counts).expected(), {10, 20, 0, 0, 150, 0});

  const TrialOptions packed_k{.inputs = {{"a", {1, 2, 3, 4}}, {"b", {10}}, {"offsets", {0, 2, 2, 3}}}};
  CpuTrial gradient(grouped({1, 4}, {4, 1}, 4), packed_k);
  check_close(gradient.expected(), {30, 0, 30});
  check_close(gradient.get("a"), {1, 2, 3, NAN});
  check_close(gradient.get("b"), {10, 10, 10, NAN});
}

TEST_CASE("random groups are even, skewed, or uneven with NaN in the spare rows") {
  const Graph graph = grouped({176, 2}, {3, 2, 1}, 4);
  CHECK(CpuTrial(graph, {.groups = GroupSizes::even}).get("offsets") == Numbers{0, 59, 117, 176});
  CHECK(CpuTrial(graph, {.groups = GroupSizes::skewed}).get("offsets") == Numbers{0, 96, 144, 176});

  CpuTrial trial(grouped({176, 2}, {40, 2, 1}, 41));
  const Numbers offsets = trial.get("offsets"), a = trial.get("a"), c = trial.expected();
  CHECK(std::is_sorted(offsets.begin(), offsets.end()));
  CHECK(std::adjacent_find(offsets.begin(), offsets.end()) != offsets.end());
  REQUIRE(offsets.back() == 165);
  const auto is_nan = [](double number) { return std::isnan(number); };
  CHECK(std::find_if(a.begin(), a.end(), is_nan) - a.begin() == 2 * 165);
  CHECK(std::none_of(c.begin(), c.end(), is_nan));
}

}  // namespace
}  // namespace kiln
