// The reference on the GPU against the reference on the CPU, and Trial's use of the GPU.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <future>

#include "jit/launch/device_timer.h"
#include "jit/reference/processor.h"
#include "jit/support/format.h"
#include "test/support/attention_case.h"
#include "test/support/backward_case.h"
#include "test/support/cpu_trial.h"
#include "test/support/needs_gpu.h"

namespace kiln {
namespace {

using namespace reference;

bool near(double a, double b, double relative, double absolute) {
  return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= relative * std::abs(b) + absolute;
}

// Stands in for a kernel: stores the reference's own results.
void store_expected(Processor& processor, reference::TensorSet& tensors) {
  const std::vector<Tensor>& outputs = tensors.expected();
  const Array* array = &tensors.arrays().back() + 1 - outputs.size();
  for (const Tensor& output : outputs) processor.run(Copy{output, *array++}, output.count());
}

// Empty if the two processors agree. It runs on a thread of its own, which starts with no context.
std::string disagreement(const Graph& graph) {
  CpuTrial host(graph);
  GpuProcessor gpu;
  reference::TensorSet device(gpu, graph, {});
  for (std::size_t output = 0; output < device.expected().size(); ++output) {
    const std::vector<Bounded> ours = read(gpu, device.expected()[output]);
    const std::vector<Bounded> theirs = read(host.cpu, host.tensors.expected()[output]);
    for (std::size_t i = 0; i < ours.size(); ++i) {
      // Bounds are summed in f32, with and without fused multiply-adds.
      if (near(ours[i].value, theirs[i].value, 1e-10, 1e-10) &&
          near(ours[i].error, theirs[i].error, 1e-2, 1e-12))
        continue;
      return fmt::format("output {}, element {}: {} within {} on the GPU, {} within {} on the CPU", output, i,
                         ours[i].value, ours[i].error, theirs[i].value, theirs[i].error);
    }
  }
  if (device.verify().passed) return "poisoned outputs passed";
  store_expected(gpu, device);
  return device.verify().message;
}

Graph all_but_attention() {
  Graph graph;
  const Value a = graph.input("a", DType::bf16, {2, 70, 37}, {4000, 1, 75});
  const Value gemm = graph.matmul(a, graph.input("b", DType::bf16, {37, 67}));
  graph.output("c", gemm, DType::f16, {.stride = {6000, 80, 1}});
  graph.output("sum", graph.reduce(gemm, Reduction::sum, {0, 1}), DType::f32);
  graph.output("amax", graph.reduce(gemm, Reduction::amax), DType::f32);
  graph.output("cast", graph.cast(a, DType::e4m3), DType::e5m2);
  for (int kind = 0; kind <= static_cast<int>(PointwiseKind::identity); ++kind) {
    const std::string_view name = op_name(PointwiseOp{static_cast<PointwiseKind>(kind)});
    std::vector operands{a};
    if (kind < static_cast<int>(PointwiseKind::relu)) operands.push_back(graph.constant(0.3));
    if (name == "floor_div") operands = {graph.pointwise("floor", {a}), graph.constant(2)};
    if (name == "select") operands.push_back(a);
    graph.output(fmt::format("y_{}", name), graph.pointwise(name, operands), DType::bf16);
  }
  const auto part = [&](const char* o, const char* lse) {
    return MergedAttention{graph.input(o, DType::f16, {2, 9, 3, 8}), graph.input(lse, DType::f32, {2, 3, 9})};
  };
  const MergedAttention merged = graph.sdpa_merge(part("o_a", "lse_a"), part("o_b", "lse_b"));
  graph.output("o", merged.o, DType::f16);
  graph.output("lse", merged.lse, DType::f32);
  return graph;
}

Graph narrow_formats() {
  using enum DType;
  Graph graph;
  const Quantized x = graph.quantize(graph.input("x", bf16, {70, 96}), {1, 32}, e4m3, e8m0);
  const Value w =
      graph.dequantize(graph.input("w", e2m1, {3, 96, 67}, {7000, 1, 98}),
                       graph.input("w_scale", e4m3, {3, 1, 2, 512}), {1, 16, 1}, ScaleLayout::swizzled);
  const Value y = graph.grouped_matmul(graph.dequantize(x.data, x.scales, {1, 32}), w,
                                       graph.input("offsets", i32, {4}), graph.input("bias", f32, {3, 67}));
  graph.output("y", y, bf16);
  graph.output("x_scale", x.scales, e8m0);
  const Quantized z = graph.quantize(graph.input("z", f32, {70, 96}), {32, 0}, e5m2, f32);
  graph.output("z_data", z.data, e5m2);
  graph.output("z_scale", z.scales, f32);
  const Value gradient = graph.grouped_matmul(
      graph.input("dy", f16, {9, 70}), graph.input("rows", f16, {70, 5}), graph.input("k_offsets", i32, {6}));
  graph.output("dw", gradient, f32);
  return graph;
}

TEST_CASE("reference: the GPU agrees with the CPU on every op, from many threads" * needs_gpu()) {
  std::vector<std::future<std::string>> results;
  results.push_back(std::async(std::launch::async, disagreement, all_but_attention()));
  results.push_back(std::async(std::launch::async, disagreement, narrow_formats()));
  for (const AttentionCase& shape : varied_attention_cases()) {
    results.push_back(std::async(std::launch::async, disagreement, shape.graph()));
  }
  for (const BackwardCase& shape : varied_backward_cases()) {
    results.push_back(std::async(std::launch::async, disagreement, shape.graph()));
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::string fault = results[i].get();
    CHECK_MESSAGE(fault.empty(), "graph ", i, ": ", fault);
  }
}

TEST_CASE("reference: a write between rows that lie 2^25 elements apart is found" * needs_gpu()) {
  constexpr std::int64_t stride = 1 << 25;
  Graph graph;
  graph.output("y", graph.input("x", DType::f16, {160, 8}), DType::f16, {.stride = {stride, 1}});
  GpuProcessor gpu;
  reference::TensorSet tensors(gpu, graph, {});
  store_expected(gpu, tensors);
  CHECK(tensors.verify().passed);
  CHECK(read_values(gpu, tensors.array("y")) == read_values(gpu, tensors.array("x")));
  const std::int64_t place = 158 * stride * 2 + 17;
  gpu.fill(tensors.array("y").data + place, 0, 1);
  CHECK(tensors.verify().message.find(fmt::format("written, {} bytes", place)) != std::string::npos);
}

TEST_CASE("reference: the timer goes round every copy, for each candidate" * needs_gpu()) {
  constexpr int copies = 3;
  GpuProcessor gpu;
  const Memory marks = gpu.allocate(2 * copies);
  gpu.fill(marks.get(), 0, 2 * copies);
  const std::vector<Candidate> candidates{[&](int copy) { gpu.fill(marks.get() + copy, 1, 1); },
                                          [&](int copy) { gpu.fill(marks.get() + copies + copy, 2, 1); }};
  const std::vector<double> times = time_candidates(gpu.stream(), candidates, copies, 1);
  REQUIRE(times.size() == 2);
  CHECK(std::min(times[0], times[1]) > 0);
  std::vector<u8> seen(2 * copies);
  gpu.download(seen.data(), marks.get(), seen.size());
  CHECK(seen == std::vector<u8>{1, 1, 1, 2, 2, 2});
}

}  // namespace
}  // namespace kiln
