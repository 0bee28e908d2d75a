// Attention and merging: the reference's values, and that its bounds pass a plain kernel and catch faults.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "jit/support/format.h"
#include "jit/support/math.h"
#include "test/jit/reference/plain.h"
#include "test/support/attention_case.h"

namespace kiln {
namespace {

// Attention row by row, either in float64 or as a kernel would round it.
class PlainAttention {
 public:
  // With FP8 operands, a kernel's P is e4m3, and a wide kernel's f16.
  enum Precision { exact, kernel, wide_kernel };

  // `missed` is how many of each row's last keys a faulty kernel leaves out; a negative one reads on.
  PlainAttention(const AttentionCase& shape, CpuTrial& trial, Precision precision, int missed = 0)
      : case_(shape), exact_(precision == exact), wide_(precision == wide_kernel), missed_(missed) {
    for (const std::string& name : trial.tensors.def().tensor_names) in_[name] = trial.get(name);
    o.assign(in_["o"].size(), 0);
    lse.assign(in_["lse"].size(), -std::numeric_limits<double>::infinity());
    for (int batch = 0; batch < case_.batch; ++batch) {
      for (int query = 0; query < query_count(batch); ++query) {
        for (int head = 0; head < case_.heads; ++head) attend(batch, query, head);
      }
    }
  }

  Verdict judged_by(CpuTrial& trial) const {
    trial.put("lse", lse);
    trial.put("amax", amax);
    return trial.judge("o", o);
  }

  Numbers o, lse, amax{0};

 private:
  int number(const char* name, int index) { return static_cast<int>(in_[name][index]); }
  double scale(const char* name) { return in_.contains(name) ? in_[name][0] : 1; }
  double narrow(double value) const { return exact_ ? value : static_cast<float>(value); }

  int query_count(int batch) {
    return case_.packed_q ? number("cu_q", batch + 1) - number("cu_q", batch) : case_.queries;
  }

  int key_count(int batch) {
    if (in_.contains("lengths")) return number("lengths", batch);
    return case_.packed_kv ? number("cu_kv", batch + 1) - number("cu_kv", batch) : case_.keys;
  }

  int slot(int batch, int key) {
    if (case_.packed_kv) return number("cu_kv", batch) + key;
    if (case_.page_size == 0) return batch * case_.keys + key;
    const int page = number("table", batch * ceil_div(case_.keys, case_.page_size) + key / case_.page_size);
    return page * case_.page_size + key % case_.page_size;
  }

  // The rows of K and V that a query reads.
  std::vector<int> visible_rows(int batch, int query, int head) {
    const int keys = key_count(batch);
    const auto [first, end] = visible_keys(case_.options, query, query_count(batch), keys);
    std::vector<int> rows;
    for (int key = first; key < std::min(keys, end - missed_); ++key) {
      rows.push_back(slot(batch, key) * case_.kv_heads + head / (case_.heads / case_.kv_heads));
    }
    return rows;
  }

  double logit(int q_row, int k_row) {
    const auto q = in_["q"].begin() + q_row * case_.qk_size, k = in_["k"].begin() + k_row * case_.qk_size;
    const std::vector<float> a(q, q + case_.qk_size), b(k, k + case_.qk_size);
    const double dot =
        exact_ ? std::inner_product(q, q + case_.qk_size, k, 0.0) : plain_dot(case_.dtype, a, b);
    const float factor = case_.options.scale.value_or(1 / std::sqrt(case_.qk_size));
    const double score = narrow(dot * narrow(factor * scale("q_scale") * scale("k_scale")));
    const double cap = case_.options.softcap;
    if (cap == 0) return score;
    return narrow(cap * (exact_ ? std::tanh(score / cap) : worst_tanh(score / cap, k_row)));
  }

  double p_times_v(const Numbers& p, const std::vector<int>& rows, int column) {
    const Numbers& v = in_["v"];
    const DType dtype = case_.dtype == DType::e4m3 && wide_ ? DType::f16 : case_.dtype;
    const double lift = dtype == DType::e4m3 ? 256 : 1;
    std::vector<float> rounded, values;
    double sum = 0;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      rounded.push_back(round_to(dtype, p[i] * lift));
      sum += p[i] * values.emplace_back(v[rows[i] * case_.v_size + column]);
    }
    return exact_ ? sum : plain_dot(dtype, rounded, values) / lift;
  }

  void attend(int batch, int query, int head) {
    const int token = (case_.packed_q ? number("cu_q", batch) : batch * case_.queries) + query;
    const std::vector<int> rows = visible_rows(batch, query, head);
    const double sink = case_.sinks ? in_["sinks"][head] : -INFINITY;
    Numbers p;
    double max = sink;
    for (const int row : rows) max = std::max(max, p.emplace_back(logit(token * case_.heads + head, row)));
    double total = case_.sinks ? std::exp(sink - max) : 0;
    for (double& each : p) total = narrow(total + (each = narrow(std::exp(narrow(each - max)))));

    for (const double each : p) amax[0] = std::max(amax[0], each / total);
    const int place = case_.packed_q ? head * case_.batch * case_.queries + token
                                     : (batch * case_.heads + head) * case_.queries + query;
    lse[place] = narrow(max + std::log(total)) * (case_.options.lse_base2 ? std::numbers::log2e : 1);
    for (int column = 0; column < case_.v_size; ++column) {
      o[(token * case_.heads + head) * case_.v_size + column] =
          rows.empty() ? 0 : p_times_v(p, rows, column) / total * scale("v_scale");
    }
  }

  AttentionCase case_;
  bool exact_, wide_;
  int missed_;
  std::map<std::string, Numbers> in_;
};

TEST_CASE("each feature gives the values of attention row by row, and a plain kernel passes") {
  std::uint64_t seed = 0;
  for (const AttentionCase& shape : varied_attention_cases()) {
    CAPTURE(++seed);
    CpuTrial trial(shape.graph(), {.seed = seed});
    const PlainAttention exact(shape, trial, PlainAttention::exact);
    check_close(trial.expected(0), exact.o);
    check_close(trial.expected(1), exact.lse);
    check_close(trial.expected(2), exact.amax);
    check_passes(PlainAttention(shape, trial, PlainAttention::kernel).judged_by(trial));
  }
}

// Most rows of O show the fault by themselves. In the rest, the keys at fault weigh next to nothing.
void check_rows_catch(const AttentionCase& shape, int missed, PlainAttention::Precision precision) {
  CpuTrial trial(shape.graph(), {.p_in_f16 = precision == PlainAttention::wide_kernel});
  const PlainAttention right(shape, trial, precision);
  const PlainAttention wrong(shape, trial, precision, missed);
  const Verdict verdict = right.judged_by(trial);
  check_passes(verdict);
  CHECK(verdict.worst < 0.6);
  int caught = 0;
  for (int row = 0; row < shape.queries; ++row) {
    Numbers o = right.o;
    std::copy_n(wrong.o.begin() + row * shape.v_size, shape.v_size, o.begin() + row * shape.v_size);
    caught += trial.judge("o", o).passed ? 0 : 1;
  }
  CHECK(caught >= shape.queries * 3 / 4);
}

TEST_CASE("one key too few or too many in a short row, or a block too few in a long one, is caught") {
  using enum PlainAttention::Precision;
  for (const auto& [dtype, precision] : {std::pair{DType::bf16, kernel},
                                         {DType::f16, kernel},
                                         {DType::e4m3, kernel},
                                         {DType::e4m3, wide_kernel}}) {
    const std::string kind = fmt::format("{}{}", dtype_name(dtype), precision == wide_kernel ? ", wide" : "");
    CAPTURE(kind);
    const AttentionCase causal{.dtype = dtype,
                               .queries = 8,
                               .keys = 9,
                               .qk_size = 64,
                               .v_size = 64,
                               .options = {.causal = Causal::top_left}};
    check_rows_catch(causal, 1, precision);
    check_rows_catch(causal, -1, precision);
    check_rows_catch({.dtype = dtype, .queries = 4, .keys = 1024, .qk_size = 32, .v_size = 32}, 64,
                     precision);
  }
}

// The first column of each row.
Numbers first_column(const Numbers& o, std::size_t columns) {
  Numbers column;
  for (std::size_t i = 0; i < o.size(); i += columns) column.push_back(o[i]);
  return column;
}

Numbers mean_of_visible_rows(int queries, int keys, Causal causal) {
  Numbers v;
  for (int key = 0; key < keys; ++key) v.insert(v.end(), 16, key + 1);
  const AttentionCase shape{.queries = queries, .keys = keys, .options = {.causal = causal}};
  return first_column(CpuTrial(shape.graph(), {.inputs = {{"q", {0}}, {"v", v}}}).expected(), 16);
}

TEST_CASE("the diagonal starts from the corner that the mask names") {
  check_close(mean_of_visible_rows(2, 5, Causal::bottom_right), {2.5, 3});
  check_close(mean_of_visible_rows(5, 2, Causal::bottom_right), {0, 0, 0, 1, 1.5});
  check_close(mean_of_visible_rows(2, 5, Causal::top_left), {1, 1.5});
  check_close(mean_of_visible_rows(5, 2, Causal::top_left), {1, 1.5, 1.5, 1.5, 1.5});
}

TEST_CASE("a row without keys has output 0, and an LSE of -inf or of its sink") {
  AttentionCase shape{.batch = 3, .queries = 2, .keys = 3, .packed_q = true, .packed_kv = true};
  TrialOptions options{.inputs = {{"cu_q", {0, 0, 1, 6}}, {"cu_kv", {0, 5, 9, 9}}, {"q", {0}}, {"v", {2}}}};
  CpuTrial trial(shape.graph(), options);
  check_close(first_column(trial.expected(0), 16), {2, 0, 0, 0, 0, 0});
  check_close(trial.expected(1), {std::log(4), -INFINITY, -INFINITY, -INFINITY, -INFINITY, -INFINITY});

  shape.sinks = true;
  options.inputs["sinks"] = {0};
  CpuTrial with_sink(shape.graph(), options);
  check_close(first_column(with_sink.expected(0), 16), {1.6, 0, 0, 0, 0, 0});
  check_close(with_sink.expected(1), {std::log(5), 0, 0, 0, 0, 0});
  check_close(with_sink.expected(2), {0.2});
}

TEST_CASE("slots past a sequence's length and unused entries of its page table are never read") {
  for (const int page_size : {0, 16}) {
    const AttentionCase shape{.batch = 2, .keys = 128, .lengths = true, .page_size = page_size, .pages = 16};
    CpuTrial trial(shape.graph(), {.inputs = {{"lengths", {1, 37}}, {"v", {2}}}});
    const Numbers v = trial.get("v");
    CHECK(std::count(v.begin(), v.end(), 2) == 38 * 16);
    check_close(trial.expected(), Numbers(32, 2));
  }
}

TEST_CASE("packed rows past the last offset must be 0") {
  const AttentionCase shape{.queries = 3, .keys = 4, .packed_q = true};
  CpuTrial trial(shape.graph(), {.inputs = {{"cu_q", {0, 2}}}});
  PlainAttention plain(shape, trial, PlainAttention::kernel);
  check_passes(plain.judged_by(trial));
  plain.o.back() = 7;
  CHECK_FALSE(plain.judged_by(trial).passed);
}

TEST_CASE("a merge weighs each part by its sum of exponentials, in either base") {
  for (const bool base2 : {false, true}) {
    Graph graph;
    const Value q = graph.input("q", DType::f16, {2, 7, 3, 8}),
                kv = graph.input("kv", DType::f16, {2, 5, 3, 8});
    const Value other = graph.input("other", DType::f16, {2, 5, 3, 8});
    const Value length = graph.input("length", DType::i32, {2});
    const AttentionResult first = graph.sdpa(q, kv, kv, {.lse_base2 = base2, .seqlens_kv = length});
    const AttentionResult second = graph.sdpa(q, other, other, {.lse_base2 = base2});
    const MergedAttention merged = graph.sdpa_merge({first.o, first.lse}, {second.o, second.lse}, base2);
    for (const auto& [name, value] : {std::pair{"o", merged.o},
                                      {"lse", merged.lse},
                                      {"o_a", first.o},
                                      {"lse_a", first.lse},
                                      {"o_b", second.o},
                                      {"lse_b", second.lse}}) {
      graph.output(name, value, DType::f32);
    }
    CpuTrial trial(graph, {.inputs = {{"length", {0, 4}}}});
    const Numbers o_a = trial.expected(2), lse_a = trial.expected(3);
    const Numbers o_b = trial.expected(4), lse_b = trial.expected(5);
    const double base = base2 ? 2 : std::numbers::e;
    Numbers o(o_a.size()), lse(lse_a.size());
    for (std::size_t i = 0; i < o.size(); ++i) {
      const std::size_t row = (i / 168 * 3 + i / 8 % 3) * 7 + i / 24 % 7;
      const double a = std::pow(base, lse_a[row]), b = std::pow(base, lse_b[row]);
      o[i] = (a * o_a[i] + b * o_b[i]) / (a + b);
      lse[row] = std::log(a + b) / std::log(base);
    }
    check_close(trial.expected(0), o);
    check_close(trial.expected(1), lse);
  }
}

TEST_CASE("a merge ignores the output of a part without keys, and its bound is that of f32") {
  Graph graph;
  const auto part = [&](const char* o, const char* lse) {
    return MergedAttention{graph.input(o, DType::f32, {3, 1, 1}), graph.input(lse, DType::f32, {1, 3})};
  };
  const MergedAttention merged = graph.sdpa_merge(part("o_a", "lse_a"), part("o_b", "lse_b"));
  graph.output("o", merged.o, DType::f32);
  graph.output("lse", merged.lse, DType::f32);
  CpuTrial trial(graph, {.inputs = {{"o_a", {NAN, NAN, 1}},
                                    {"lse_a", {-INFINITY, -INFINITY, 0}},
                                    {"o_b", {NAN, 5, 3}},
                                    {"lse_b", {-INFINITY, 2, 0}}}});
  trial.put("lse", {-INFINITY, 2, std::log(2)});
  check_passes(trial.judge("o", {0, 5, 2}));
  CHECK_FALSE(trial.judge("o", {0, 5, 2.0001}).passed);
}

}  // namespace
}  // namespace kiln
