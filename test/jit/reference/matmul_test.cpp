// GEMMs: the reference's values, and that its bounds pass a plain kernel and catch a faulty one.
#include <algorithm>
#include <cmath>

#include "test/jit/reference/plain.h"

namespace kiln {
namespace {

Graph gemm(DType operands, DType result, int m, int n, int k) {
  Graph graph;
  const Value a = graph.input("a", operands, {m, k});
  graph.output("c", graph.matmul(a, graph.input("b", operands, {k, n}, {1, k})), result);
  return graph;
}

// Leaves out the last `dropped` terms.
Numbers plain_gemm(DType operands, const Numbers& a, const Numbers& b, std::size_t k, int dropped = 0) {
  const std::size_t n = b.size() / k;
  Numbers c;
  std::vector<float> column(k - dropped);
  for (auto start = a.begin(); start != a.end(); start += k) {
    const std::vector<float> row(start, start + k - dropped);
    for (std::size_t j = 0; j < n; ++j) {
      for (std::size_t i = 0; i < column.size(); ++i) column[i] = b[i * n + j];
      c.push_back(plain_dot(operands, row, column));
    }
  }
  return c;
}

TEST_CASE("a GEMM over several tiles, with broadcast batches and odd strides, is the sum of its terms") {
  constexpr int m = 67, n = 70, k = 19;
  Graph graph;
  const Value left = graph.input("a", DType::f16, {2, 1, m, k}, {2000, 0, 1, m + 2});
  graph.output("c", graph.matmul(left, graph.input("b", DType::f16, {3, k, n})), DType::f32);
  CpuTrial trial(graph);
  const Numbers a = trial.get("a"), b = trial.get("b");
  Numbers c(6 * m * n);
  for (int index = 0; index < 6 * m * n; ++index) {
    const int batch = index / (m * n), row = index / n % m, column = index % n;
    for (int i = 0; i < k; ++i)
      c[index] += a[(batch / 3 * m + row) * k + i] * b[(batch % 3 * k + i) * n + column];
  }
  check_close(trial.expected(), c);
}

TEST_CASE("a GEMM over no terms is 0, and one without rows is empty") {
  check_close(CpuTrial(gemm(DType::bf16, DType::f32, 2, 2, 0)).expected(), {0, 0, 0, 0});
  check_passes(CpuTrial(gemm(DType::bf16, DType::f32, 0, 8, 8)).tensors.verify());
}

TEST_CASE("a plain GEMM passes with room to spare, and one dropped term does not") {
  for (const DType operands : {DType::bf16, DType::f16, DType::f32}) {
    for (const int k : {48, 2048}) {
      CAPTURE(dtype_name(operands));
      CAPTURE(k);
      const int side = k > 1000 ? 4 : 48;
      for (const DType result : {DType::f32, DType::bf16}) {
        CpuTrial trial(gemm(operands, result, side, side, k));
        const Numbers a = trial.get("a"), b = trial.get("b");
        const Verdict verdict = trial.judge("c", plain_gemm(operands, a, b, k));
        check_passes(verdict);
        if (result == DType::f32) CHECK(verdict.worst < 0.4);
        CHECK_FALSE(trial.judge("c", plain_gemm(operands, a, b, k, 1)).passed);
      }
    }
  }
}

TEST_CASE("truncation of one sign, where all terms are positive, is within the bound") {
  constexpr int k = 4096;
  for (const DType operands : {DType::f16, DType::f32}) {
    const Graph graph = gemm(operands, DType::f32, 2, 2, k);
    Numbers positive = CpuTrial(graph).get("a");
    for (double& number : positive) number = std::abs(number);
    CpuTrial trial(graph, {.inputs = {{"a", positive}, {"b", positive}}});
    check_passes(trial.judge("c", plain_gemm(operands, positive, positive, k)));
  }
}

TEST_CASE("a computed operand is rounded, and the bound allows for roundings that flip") {
  constexpr int m = 24, k = 256;
  Graph graph;
  const Value x = graph.input("x", DType::bf16, {m, k}), w = graph.input("w", DType::bf16, {k, k});
  graph.output("y", graph.matmul(graph.relu(graph.matmul(x, w)), w), DType::f32);
  CpuTrial trial(graph);
  const Numbers weights = trial.get("w");
  Numbers hidden = plain_gemm(DType::bf16, trial.get("x"), weights, k);
  for (double& number : hidden) number = std::max(number, 0.0);
  CHECK_FALSE(trial.judge("y", plain_gemm(DType::f32, hidden, weights, k)).passed);
  for (double& number : hidden) number = round_to(DType::bf16, number);
  check_passes(trial.judge("y", plain_gemm(DType::bf16, hidden, weights, k)));
}

TEST_CASE("a NaN or an infinity in an operand decides its row exactly") {
  CpuTrial trial(gemm(DType::f16, DType::f16, 3, 1, 2),
                 {.inputs = {{"a", {NAN, 1, INFINITY, 1, 1, 1}}, {"b", {2}}}});
  check_passes(trial.judge("c", {NAN, INFINITY, 4}));
  CHECK_FALSE(trial.judge("c", {2, INFINITY, 4}).passed);
  CHECK_FALSE(trial.judge("c", {NAN, NAN, 4}).passed);
}

}  // namespace
}  // namespace kiln
