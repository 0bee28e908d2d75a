// Attention's gradients: the reference's values, and that its bounds pass a plain kernel and catch faults.
#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "test/jit/reference/plain.h"
#include "test/support/backward_case.h"

namespace kiln {
namespace {

// The gradients pair by pair, either in float64 or as a kernel would round them.
class PlainBackward {
 public:
  enum Precision { exact, kernel };

  // A faulty kernel leaves out the last `missed` keys that each query sees.
  PlainBackward(const BackwardCase& shape, CpuTrial& trial, Precision precision, int missed = 0)
      : case_(shape), exact_(precision == exact) {
    for (const std::string& name : trial.tensors.def().tensor_names) {
      Numbers& numbers = tensors[name] = trial.get(name);
      if (name.starts_with('d') && name != "do") std::fill(numbers.begin(), numbers.end(), 0);
    }
    for (int batch = 0; batch < case_.batch; ++batch) {
      const int first_query = start("cu_q", batch, case_.queries),
                first_key = start("cu_kv", batch, case_.keys);
      const int queries = start("cu_q", batch + 1, case_.queries) - first_query;
      const int keys = start("cu_kv", batch + 1, case_.keys) - first_key;
      const AttentionOptions& options = case_.options;
      for (int query = 0; query < queries; ++query) {
        const auto [begin, end] = visible_keys(options, query, queries, keys);
        for (int head = 0; head < case_.heads; ++head) {
          const int place = case_.packed ? head * case_.batch * case_.queries + first_query + query
                                         : (batch * case_.heads + head) * queries + query;
          const double lse = tensors["lse"][place] * (options.lse_base2 ? std::numbers::ln2 : 1);
          add_row(first_query + query, head, lse, first_key + begin, first_key + end - missed);
        }
      }
    }
  }

  Verdict judged_by(CpuTrial& trial) {
    for (const char* name : {"dq", "dk", "dv", "dsinks"}) {
      if (tensors.contains(name)) trial.put(name, tensors[name]);
    }
    return trial.tensors.verify();
  }

  std::map<std::string, Numbers> tensors;

 private:
  int start(const char* offsets, int batch, int length) {
    return case_.packed ? static_cast<int>(tensors[offsets][batch]) : batch * length;
  }
  double narrow(double value) const { return exact_ ? value : static_cast<float>(value); }
  double half(double value) const { return exact_ ? value : round_to(case_.dtype, value); }

  double dot(const double* a, const double* b, int size) const {
    if (exact_) return std::inner_product(a, a + size, b, 0.0);
    return plain_dot(case_.dtype, std::vector<float>(a, a + size), std::vector<float>(b, b + size));
  }
  void add(double* sum, double factor, const double* row, int size) const {
    for (int i = 0; i < size; ++i) sum[i] = narrow(sum[i] + factor * row[i]);
  }

  void add_row(int token, int head, double lse, int begin, int end) {
    const int qk_size = case_.qk_size, v_size = case_.v_size, row = token * case_.heads + head;
    const auto at = [&](const char* name, int index, int size) { return &tensors[name][index * size]; };
    const float scale = case_.options.scale.value_or(1 / std::sqrt(qk_size));
    const double cap = case_.options.softcap;
    const double* d_o = at("do", row, v_size);
    const double mean = dot(d_o, at("o", row, v_size), v_size);
    if (case_.sinks) tensors["dsinks"][head] -= narrow(std::exp(tensors["sinks"][head] - lse) * mean);
    for (int key = begin; key < end; ++key) {
      const int key_row = key * case_.kv_heads + head / (case_.heads / case_.kv_heads);
      const double score = narrow(dot(at("q", row, qk_size), at("k", key_row, qk_size), qk_size) * scale);
      const double squashed = cap == 0 ? 0 : exact_ ? std::tanh(score / cap) : worst_tanh(score / cap, key);
      const double p = half(std::exp(narrow((cap == 0 ? score : cap * squashed) - lse)));
      const double slope = 1 - squashed * squashed;
      const double ds = half(p * slope * (dot(d_o, at("v", key_row, v_size), v_size) - mean)) * scale;
      add(at("dq", row, qk_size), ds, at("k", key_row, qk_size), qk_size);
      add(at("dk", key_row, qk_size), ds, at("q", row, qk_size), qk_size);
      add(at("dv", key_row, v_size), p, d_o, v_size);
    }
  }

  BackwardCase case_;
  bool exact_;
};

TEST_CASE("each feature gives the gradients pair by pair, and a plain kernel passes") {
  std::uint64_t seed = 0;
  for (const BackwardCase& shape : varied_backward_cases()) {
    CAPTURE(++seed);
    CpuTrial trial(shape.graph(), {.seed = seed});
    PlainBackward exact(shape, trial, PlainBackward::exact);
    check_close(trial.expected(0), exact.tensors["dq"]);
    check_close(trial.expected(1), exact.tensors["dk"]);
    check_close(trial.expected(2), exact.tensors["dv"]);
    if (shape.sinks) check_close(trial.expected(3), exact.tensors["dsinks"]);
    check_passes(PlainBackward(shape, trial, PlainBackward::kernel).judged_by(trial));
  }
}

TEST_CASE("the gradients are the finite differences of the forward pass") {
  Graph graph;
  const auto rows = [&](const char* name, int length, int heads) {
    return graph.input(name, DType::f16, {1, length, heads, 8});
  };
  const Value q = rows("q", 5, 2), k = rows("k", 7, 1), v = rows("v", 7, 1);
  const AttentionOptions options{.causal = Causal::bottom_right,
                                 .window_left = 3,
                                 .softcap = 2,
                                 .lse_base2 = true,
                                 .sinks = graph.input("sinks", DType::f16, {2})};
  const Value d_o = rows("do", 5, 2);
  const AttentionResult forward = graph.sdpa(q, k, v, options);
  const AttentionGradients gradients = graph.sdpa_backward(q, k, v, forward.o, d_o, forward.lse, options);
  for (const auto& [name, value] : {std::pair{"dq", gradients.dq},
                                    {"dk", gradients.dk},
                                    {"dv", gradients.dv},
                                    {"dsinks", gradients.dsinks}}) {
    graph.output(name, value, DType::f32);
  }
  graph.output("loss", graph.reduce(graph.mul(forward.o, d_o), Reduction::sum), DType::f32);

  CpuTrial trial(graph);
  constexpr double step = 0x1p-7;
  for (int tensor = 0; tensor < 4; ++tensor) {
    const std::string name = graph.tensor_names()[tensor];
    const Numbers values = trial.get(name), gradient = trial.expected(tensor);
    for (std::size_t i = 1; i < values.size(); i += 13) {
      const auto loss_at = [&](double change) {
        Numbers changed = values;
        changed[i] += change;
        CpuTrial nearby(graph, {.inputs = {{name, changed}}});
        return std::pair(nearby.get(name)[i], nearby.expected(4)[0]);
      };
      const auto [above, high] = loss_at(step);
      const auto [below, low] = loss_at(-step);
      CHECK_MESSAGE(std::abs((high - low) / (above - below) - gradient[i]) < 2e-3, name, "[", i, "]");
    }
  }
}

// Most of the rows that the fault changes show it by themselves.
void check_rows_catch(const BackwardCase& shape, int missed, const std::string& name, int first_row,
                      int rows) {
  CpuTrial trial(shape.graph());
  PlainBackward right(shape, trial, PlainBackward::kernel),
      wrong(shape, trial, PlainBackward::kernel, missed);
  const Verdict verdict = right.judged_by(trial);
  check_passes(verdict);
  CHECK(verdict.worst < 0.6);
  int caught = 0;
  for (int row = first_row; row < first_row + rows; ++row) {
    Numbers gradient = right.tensors[name];
    std::copy_n(&wrong.tensors[name][row * shape.qk_size], shape.qk_size, &gradient[row * shape.qk_size]);
    caught += trial.judge(name, gradient).passed ? 0 : 1;
  }
  CHECK_MESSAGE(caught >= rows * 3 / 4, name);
}

TEST_CASE("one pair too few in a short row of a gradient, or a block too few in a long one, is caught") {
  const BackwardCase causal{.wide_results = true,
                            .queries = 9,
                            .keys = 9,
                            .qk_size = 32,
                            .v_size = 32,
                            .options = {.causal = Causal::top_left}};
  for (const char* name : {"dq", "dk", "dv"}) check_rows_catch(causal, 1, name, 1, 8);
  check_rows_catch({.wide_results = true, .queries = 4, .keys = 512, .qk_size = 16, .v_size = 16}, 64, "dq",
                   0, 4);
}

TEST_CASE("rows that meet nothing have gradient 0, and rows outside every sequence are NaN and ignored") {
  const BackwardCase shape{.batch = 3, .queries = 2, .keys = 4, .qk_size = 8, .v_size = 8, .packed = true};
  CpuTrial trial(shape.graph(), {.inputs = {{"cu_q", {0, 0, 1, 4}}, {"cu_kv", {0, 5, 9, 9}}}});
  for (const char* name : {"q", "k", "v", "do"}) CHECK(std::isnan(trial.get(name).back()));
  const Numbers dq = trial.expected(0), dk = trial.expected(1), dv = trial.expected(2);
  CHECK(std::count(dq.begin() + 8, dq.begin() + 32, 0.0) == 24);
  CHECK(std::count(dk.begin(), dk.begin() + 40, 0.0) == 40);
  CHECK(std::count(dv.begin(), dv.begin() + 40, 0.0) == 40);
  check_passes(PlainBackward(shape, trial, PlainBackward::kernel).judged_by(trial));
}

TEST_CASE("a row with a very low LSE counts as hidden under a bias, but not under a mask alone") {
  const auto dv_with = [](const ScoreCase& scores, const char* input) {
    const BackwardCase shape{.queries = 1, .keys = 1, .qk_size = 16, .v_size = 16, .scores = scores};
    return CpuTrial(shape.graph(), {.inputs = {{"q", {-2048}}, {"k", {2048}}, {"do", {3}}, {input, {1}}}})
        .expected(2)[0];
  };
  CHECK(dv_with({.mask = ScoreCase::matrix}, "mask") == 3);
  CHECK(dv_with({.bias = ScoreCase::of_each_score}, "bias") == 0);
}

}  // namespace
}  // namespace kiln
