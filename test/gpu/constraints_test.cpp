// Results under a cap on SMs, and the bits of one row in batches of many sizes.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <future>
#include <map>
#include <random>

#include "jit/support/format.h"
#include "kiln/session.h"
#include "test/support/constrained.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

// A batch that holds the probe as one row of its first input. Its other inputs come from the same seed.
struct Batch {
  DimValues dims;
  std::int64_t rows;
  std::int64_t place;
  TrialOptions options = {};
};

std::vector<double> noise(std::int64_t count, unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<double> values(count);
  for (double& value : values) value = static_cast<double>(random() % 4001) / 500 - 4;
  return values;
}

Graph at(Graph graph, const DimValues& dims) {
  for (const auto& [symbol, values] : dims) graph.set_dims(symbol, values);
  return graph;
}

using Answers = std::map<std::vector<double>, std::string>;

// What each plan that the tuner could choose makes of the probe, and the first plan to give each answer.
Answers answers_in(const Graph& graph, Batch batch, std::int64_t width, const std::string& profile) {
  const std::vector<std::string> names = graph.tensor_names();
  std::vector<double>& input = batch.options.inputs[names.front()];
  input = noise(batch.rows * width, batch.rows + 2);
  const std::vector<double> probe = noise(width, 1);
  std::copy(probe.begin(), probe.end(), input.begin() + batch.place * width);
  if (std::count(names.begin(), names.end(), "x_scale") != 0) batch.options.inputs["x_scale"] = {0.7};
  std::vector<Dim> dims;
  for (const auto& [symbol, values] : batch.dims) dims.push_back({symbol, values.front()});

  // Batch invariance ties plans to one GPU's rule, and these may be another's. So only the ranking sees it.
  Graph unconstrained = graph;
  unconstrained.set_constraints({});
  Answers answers;
  Trial trial(graph, dims, batch.options);
  for (const std::string& name : ranked_plans(at(graph, batch.dims), profile)) {
    trial.run(Session().plan(unconstrained, {name}));
    const std::vector<double> output = trial.read(names.back());
    const std::int64_t length = std::ssize(output) / batch.rows;
    const auto row = output.begin() + batch.place * length;
    answers.try_emplace({row, row + length}, fmt::format("{} on {} rows", name, batch.rows));
  }
  return answers;
}

std::vector<std::string> distinct_answers(const Graph& graph, const std::vector<Batch>& batches,
                                          std::int64_t width, const char* profile = "h100") {
  std::vector<std::future<Answers>> running;
  running.reserve(batches.size());
  for (const Batch& batch : batches)
    running.push_back(std::async(std::launch::async, answers_in, graph, batch, width, profile));
  Answers answers;
  for (auto& each : running) answers.merge(each.get());
  std::vector<std::string> plans;
  for (const auto& [answer, plan] : answers) plans.push_back(plan);
  return plans;
}

void check_invariant(const Graph& graph, const std::vector<Batch>& batches, std::int64_t width) {
  for (const char* profile : {"h100", "l40s"}) {
    const std::vector<std::string> plans = distinct_answers(graph, batches, width, profile);
    CHECK_MESSAGE(plans.size() == 1, join(plans, "\n"));
  }
}

constexpr Constraints invariant{.batch_invariant = true};

}  // namespace

TEST_SUITE("constraints" * needs_gpu()) {
  TEST_CASE("constraints: every candidate is right under a cap on SMs") {
    std::vector<KernelCase> cases;
    const auto add = [&](const Graph& graph) {
      for (const std::string& plan : ranked_plans(graph)) cases.push_back({graph, plan});
      cases.push_back({graph, ranked_plans(graph, "l40s").at(0)});
    };
    for (const int cap : {3, 100}) {
      for (const int m : {5, 700}) add(at(projection({cap}), {{"m", {m}}}));
      for (const int queries : {1, 300})
        add(at(cached_attention({cap}), {{"batch", {5}}, {"queries", {queries}}, {"keys", {1000}}}));
    }
    for (const DType dtype : {DType::e4m3, DType::f32}) add(at(projection({3}, dtype), {{"m", {200}}}));
    add(attention_gradients({3}));
    check_on_gpu(cases);
  }

  TEST_CASE("constraints: a row of a GEMM has the same bits in every batch") {
    std::vector<Batch> batches;
    for (const int m : {1, 2, 9, 17, 33, 65, 129, 193, 300, 500, 1000, 2049})
      batches.push_back({{{"m", {m}}}, m, m * 2 / 3});
    for (const DType dtype : {DType::bf16, DType::e4m3, DType::f32})
      check_invariant(projection(invariant, dtype), batches, 2048);
    batches.resize(2);
    CHECK(distinct_answers(projection({}), batches, 2048).size() > 1);
  }

  TEST_CASE("constraints: a query has the same bits in every batch, in prefill and in decoding") {
    std::vector<Batch> batches;
    for (const auto& [batch, queries, keys] : {std::array{1, 1, 900},
                                               {3, 1, 5000},
                                               {70, 1, 1000},
                                               {2, 7, 900},
                                               {1, 60, 2000},
                                               {3, 300, 1024},
                                               {1, 900, 20000}}) {
      // The probe is the last query of the first sequence, which has 900 keys.
      std::vector<double> lengths(batch, keys - 11);
      lengths[0] = 900;
      batches.push_back({{{"batch", {batch}}, {"queries", {queries}}, {"keys", {keys}}},
                         std::int64_t{batch} * queries,
                         queries - 1,
                         {.inputs = {{"lengths", lengths}}}});
    }
    for (const int window : {-1, 300}) check_invariant(cached_attention(invariant, window), batches, 512);
    batches.resize(2);
    CHECK(distinct_answers(cached_attention({}), batches, 512).size() > 1);
  }
}

}  // namespace kiln::test
