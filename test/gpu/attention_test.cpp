// The attention kernels against the reference, element by element.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <random>
#include <tuple>

#include "jit/support/format.h"
#include "kiln/session.h"
#include "test/gpu/draws.h"
#include "test/support/attention_case.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

using enum Causal;

struct ForwardDraws : Draws {
  AttentionCase next() {
    AttentionCase one{.dtype = pick(DType::bf16, DType::bf16, DType::f16, DType::e4m3)};
    one.result = pick(DType::bf16, DType::f16, DType::bf16, DType::f32);
    one.batch = up_to(one_in(8) ? 40 : 4);
    one.queries = pick(1, up_to(8), up_to(200), up_to(500));
    one.keys = pick(one.queries, up_to(200), up_to(700), up_to(2500));
    one.kv_heads = up_to(3);
    one.heads = one.kv_heads * pick(1, 1, 2, 4, 5, 8);
    std::tie(one.qk_size, one.v_size) = head_sizes(one.dtype == DType::e4m3 ? 16 : 8);
    one.packed_q = one_in(3);
    if (one_in(3)) {
      one.page_size = pick(1, 16, 16, 64, 256, up_to(50));
      one.pages = one.batch * (one.keys / one.page_size + 2);
    } else {
      one.packed_kv = one.packed_q && !one_in(4);
      one.lengths = one_in(3);
    }
    one.sinks = one_in(4);
    one.options = options();
    one.lse = one_in(2);
    one.amax = one_in(8);
    one.o_amax = one_in(8);
    one.head_gap = one_in(4) ? 16 : 0;
    one.token_gap = one_in(4) ? 48 : 0;
    return one;
  }
};

// Makes a subcase for Hopper's plans, and one for those of each other architecture.
void for_each_gpu(const std::function<void(const std::string& gpu)>& test) {
  SUBCASE("h100") { test("h100"); }
  for (const char* gpu : other_gpus) {
    SUBCASE(gpu) { test(gpu); }
  }
}

bool is_refused(const Graph& graph, const std::string& gpu) {
  return gpu == "a100" && graph.to_json().find("e4m3") != std::string::npos;
}

void check_as(const std::string& gpu, std::vector<KernelCase> cases) {
  std::erase_if(cases, [&](const KernelCase& one) { return is_refused(one.graph, gpu); });
  for (KernelCase& one : cases) {
    if (one.plan.empty()) one.plan = ranked_plans(one.graph, gpu).at(0);
    one.options.p_in_f16 = one.plan.starts_with("hopper");
  }
  check_on_gpu(cases, gpu);
}

void check_everywhere(const std::vector<KernelCase>& cases) {
  for_each_gpu([&](const std::string& gpu) { check_as(gpu, cases); });
}

// Runs the first plan of each engine.
void check_output(const AttentionCase& one, const TrialOptions& options,
                  const std::function<void(const std::vector<double>& o)>& check) {
  const Graph graph = one.graph();
  Trial trial(graph, {}, options);
  for (const Mode mode : {Mode::own, Mode::fallback}) {
    CAPTURE(mode);
    const Verdict verdict = trial.check(Session({.mode = mode}).plan(graph));
    CHECK_MESSAGE(verdict.passed, verdict.message);
    check(trial.read("o"));
  }
}

}  // namespace

TEST_SUITE("attention" * needs_gpu()) {
  TEST_CASE("each feature is right") {
    std::vector<KernelCase> cases;
    for (const AttentionCase& one : varied_attention_cases()) cases.push_back({one.graph()});
    check_everywhere(cases);
  }

  TEST_CASE("seeded combinations of features are right") {
    for_each_gpu([](const std::string& gpu) {
      std::seed_seq seed(gpu.begin(), gpu.end());
      ForwardDraws draws{{std::mt19937(seed)}};
      std::vector<KernelCase> cases;
      while (std::ssize(cases) < (gpu == "h100" ? 320 : 80)) {
        const Graph graph = draws.next().graph();
        if (is_refused(graph, gpu)) continue;
        const std::vector<std::string> plans = ranked_plans(graph, gpu);
        cases.push_back({graph, plans.at(draws.one_in(2) ? 0 : draws.random() % plans.size())});
      }
      check_as(gpu, cases);
    });
  }

  TEST_CASE("the example graphs are right") {
    std::vector<KernelCase> cases;
    for (const char* name : {"gqa", "mla", "fp8", "paged"}) {
      cases.push_back(
          {Graph::from_file(fmt::format(KILN_SOURCE_DIR "/examples/graphs/attention_{}.json", name))});
    }
    // At its own length, the reference takes seconds.
    cases[1].graph.set_dims("s", {1024});
    check_everywhere(cases);
  }

  TEST_CASE("a block takes several tiles under a cap on SMs") {
    std::vector<KernelCase> cases;
    for (const AttentionCase& one : varied_attention_cases()) {
      cases.push_back({one.graph()});
      cases.back().graph.set_constraints({.max_sms = 2});
    }
    check_as("l40s", cases);
  }

  TEST_CASE("any alignment and layout is right") {
    std::vector<KernelCase> cases;
    for (const DType dtype : {DType::f16, DType::e4m3}) {
      for (const int gap : {1, 2, 4}) {
        cases.push_back({AttentionCase{.dtype = dtype,
                                       .result = gap == 1 ? DType::f32 : DType::bf16,
                                       .batch = 2,
                                       .queries = 150,
                                       .keys = 200,
                                       .heads = 4,
                                       .kv_heads = 2,
                                       .qk_size = 80,
                                       .v_size = 48,
                                       .page_size = gap == 2 ? 7 : 0,
                                       .pages = 70,
                                       .head_gap = gap}
                             .graph()});
      }
    }
    Graph graph("contiguous along the tokens");
    const std::vector<Size> strides{2 * 72 * 100, 1, 72 * 100, 100};
    const auto input = [&](const char* name) {
      return graph.input(name, DType::bf16, {3, 100, 2, 72}, strides);
    };
    graph.output("o", graph.sdpa(input("q"), input("k"), input("v")).o, DType::bf16, {.stride = strides});
    cases.push_back({graph});
    check_on_gpu(cases);
  }

  TEST_CASE("every plan that the rule offers is right, over several waves") {
    std::vector<Graph> graphs;
    for (const DType dtype : {DType::bf16, DType::e4m3}) {
      for (const auto& [qk_size, v_size] :
           {std::array{64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}}) {
        for (const auto& [queries, causal] : {std::pair{1, none}, {1300, none}, {1300, bottom_right}}) {
          graphs.push_back(AttentionCase{.dtype = dtype,
                                         .result = DType::bf16,
                                         .batch = 4,
                                         .queries = queries,
                                         .keys = 2200,
                                         .heads = 16,
                                         .kv_heads = 8,
                                         .qk_size = qk_size,
                                         .v_size = v_size,
                                         .options = {.causal = causal},
                                         .amax = false}
                               .graph());
        }
      }
    }
    for_each_gpu([&](const std::string& gpu) {
      std::vector<KernelCase> cases;
      for (const Graph& graph : graphs) {
        for (const std::string& plan : ranked_plans(graph, gpu)) cases.push_back({graph, plan});
      }
      check_as(gpu, cases);
    });
  }

  TEST_CASE("Hopper's softmax may overlap its own GEMM, and FP8 values be widened first") {
    std::vector<KernelCase> cases;
    for (const auto& [is_packed, options] :
         {std::pair{false, AttentionOptions{}},
          {true, {.causal = bottom_right, .window_left = 900, .softcap = 20}},
          {false, {.causal = top_left, .scale = 3}}}) {
      const Graph graph = AttentionCase{.dtype = DType::e4m3,
                                        .result = DType::bf16,
                                        .batch = 3,
                                        .queries = 1100,
                                        .keys = 1500,
                                        .heads = 4,
                                        .kv_heads = 2,
                                        .qk_size = 128,
                                        .v_size = 112,
                                        .packed_q = is_packed,
                                        .packed_kv = is_packed,
                                        .options = options,
                                        .amax = false,
                                        .head_gap = 16}
                              .graph();
      for (const char* knobs : {"overlap=1,widen=0", "overlap=1,widen=1", "overlap=0,widen=1"})
        cases.push_back({graph, fmt::format("hopper_attention[n=128,schedule=1,pack=2,{}]", knobs)});
    }
    check_as("h100", cases);
  }

  TEST_CASE("head sizes that fill no box, and more heads than a grid has rows, are right") {
    std::vector<KernelCase> cases;
    for (const int size : {8, 40, 72, 80, 96, 112}) {
      cases.push_back({AttentionCase{.result = DType::bf16,
                                     .queries = 129,
                                     .keys = 129,
                                     .heads = 3,
                                     .kv_heads = 3,
                                     .qk_size = size,
                                     .v_size = size}
                           .graph()});
    }
    cases.push_back({AttentionCase{.queries = 2, .keys = 3, .heads = 70000, .kv_heads = 70000}.graph()});
    cases.push_back({AttentionCase{.queries = 2, .keys = 300, .heads = 200}.graph()});
    check_everywhere(cases);
  }

  TEST_CASE("offsets have 64 bits") {
    check_everywhere({{AttentionCase{.result = DType::bf16,
                                     .queries = 160,
                                     .keys = 160,
                                     .qk_size = 64,
                                     .v_size = 64,
                                     .token_gap = (1 << 25) - 64}
                           .graph()}});
  }

  TEST_CASE("the diagonal starts from the corner that was asked for") {
    struct Expectation {
      int queries, keys;
      Causal corner;
      std::vector<double> rows;
    };
    for (const Expectation& expected : {Expectation{2, 5, bottom_right, {2.5, 3}},
                                        {5, 2, bottom_right, {0, 0, 0, 1, 1.5}},
                                        {2, 5, top_left, {1, 1.5}},
                                        {5, 2, top_left, {1, 1.5, 1.5, 1.5, 1.5}}}) {
      std::vector<double> v;
      for (int key = 1; key <= expected.keys; ++key) v.insert(v.end(), 16, key);
      check_output({.result = DType::bf16,
                    .queries = expected.queries,
                    .keys = expected.keys,
                    .options = {.causal = expected.corner}},
                   {.inputs = {{"q", {0}}, {"v", v}}}, [&](const std::vector<double>& o) {
                     for (int query = 0; query < expected.queries; ++query)
                       CHECK(o[16 * query] == expected.rows[query]);
                   });
    }
  }

  TEST_CASE("sequences without queries or keys give zeros and do not hang") {
    check_output(
        {.batch = 3, .queries = 2, .keys = 3, .packed_q = true, .packed_kv = true},
        {.inputs = {{"cu_q", {0, 0, 3, 6}}, {"cu_kv", {0, 5, 9, 9}}}},
        [](const std::vector<double>& o) { CHECK(std::count(o.begin() + 3 * 16, o.end(), 0.0) == 3 * 16); });

    std::vector<KernelCase> cases;
    for (const std::string empty : {"b", "sq", "sk"}) {
      Graph graph("empty " + empty);
      const Value q = graph.input("q", DType::f16, {"b", "sq", 2, 64});
      const Value k = graph.input("k", DType::f16, {"b", "sk", 2, 64});
      const AttentionResult result = graph.sdpa(q, k, graph.input("v", DType::f16, {"b", "sk", 2, 64}));
      graph.output("o", result.o, DType::f16);
      graph.output("lse", result.lse, DType::f32);
      for (const char* symbol : {"b", "sq", "sk"}) graph.set_dims(symbol, {symbol == empty ? 0 : 3});
      cases.push_back({graph});
    }
    check_everywhere(cases);
  }

  TEST_CASE("unused slots and page-table entries may hold anything") {
    for (const int page_size : {0, 1, 16, 128}) {
      check_output({.result = DType::bf16,
                    .batch = 2,
                    .keys = 128,
                    .lengths = true,
                    .page_size = page_size,
                    .pages = 300},
                   {.inputs = {{"v", {2}}, {"lengths", {1, 37}}}}, [](const std::vector<double>& o) {
                     CHECK(std::count(o.begin(), o.end(), 2.0) == std::ssize(o));
                   });
    }
  }

  TEST_CASE("pages that lie wholly outside the window may hold NaN") {
    for (const auto& [page_size, corner] : {std::pair{16, bottom_right}, {1, bottom_right}, {16, top_left}}) {
      check_output({.result = DType::bf16,
                    .keys = 208,
                    .lengths = true,
                    .page_size = page_size,
                    .pages = 300,
                    .options = {.causal = corner, .window_left = 31}},
                   {.inputs = {{"v", {2}}, {"lengths", {200}}}}, [](const std::vector<double>& o) {
                     CHECK(std::count(o.begin(), o.end(), 2.0) == std::ssize(o));
                   });
    }
  }

  TEST_CASE("packed rows outside every sequence are 0") {
    const AttentionCase one{
        .batch = 2, .queries = 32, .keys = 600, .packed_q = true, .packed_kv = true, .amax = false};
    const TrialOptions options{.inputs = {{"cu_q", {5, 20, 48}}}};
    check_output(one, options, [](const std::vector<double>& o) {
      CHECK(std::count(o.begin(), o.begin() + 5 * 16, 0.0) == 5 * 16);
      CHECK(std::count(o.begin() + 48 * 16, o.end(), 0.0) == 16 * 16);
    });
    check_on_gpu(on_each({one.graph()}, {"hopper_attention[split=2]", "mma_attention[split=2]"}, options));

    Graph no_sequence("no sequence");
    const Value rows = no_sequence.input("rows", DType::f16, {9, 2, 64});
    const Value offsets = no_sequence.input("offsets", DType::i32, {1});
    no_sequence.output(
        "o", no_sequence.sdpa(rows, rows, rows, {.cu_seqlens_q = offsets, .cu_seqlens_kv = offsets}).o,
        DType::f16);
    check_on_gpu(on_each({no_sequence}, {"hopper_attention", "mma_attention"}));
  }

  TEST_CASE("equal scores of any size share a row equally") {
    for (const auto& [dtype, q, k] : {std::tuple{DType::bf16, 1.5e5, 1.5e5},
                                      {DType::bf16, 1.5e5, -1.5e5},
                                      {DType::bf16, 3e17, -7e17},
                                      {DType::bf16, 3e17, 7e17},
                                      {DType::f16, 3e4, 2.1e4},
                                      {DType::e4m3, 416.0, 448.0}}) {
      // The rows of V are 1 to 4, in one block of keys and in several.
      for (const int keys : {4, 400}) {
        std::vector<double> v;
        for (int key = 0; key < keys; ++key) v.insert(v.end(), 16, 1 + std::floor(4.0 * key / keys));
        const AttentionCase one{
            .dtype = dtype, .queries = 130, .keys = keys, .options = {.scale = 77.7}, .amax = false};
        TrialOptions options{.inputs = {{"q", {q}}, {"k", {k}}, {"v", v}}};
        if (dtype == DType::e4m3) options.inputs["v_scale"] = {1};
        Trial trial(one.graph(), {}, options);
        for (const char* plan : {"hopper_attention", "mma_attention"}) {
          CAPTURE(options.inputs["k"][0]);
          CAPTURE(keys);
          CAPTURE(plan);
          trial.run(Session().plan(one.graph(), {plan}));
          for (const double element : trial.read("o")) REQUIRE(element == doctest::Approx(2.5));
        }
      }
    }
  }

  TEST_CASE("scores far from 0 neither overflow nor vanish") {
    std::vector<KernelCase> cases;
    for (const DType dtype : {DType::f16, DType::bf16}) {
      AttentionCase one{
          .dtype = dtype, .queries = 192, .keys = 700, .qk_size = 64, .v_size = 64, .amax = false};
      cases.push_back({one.graph(), "", {.inputs = {{"q", {-5}}, {"k", {3}}}}});
      for (const double scale : {6.0, 1e8}) {
        one.options.scale = scale;
        cases.push_back({one.graph()});
      }
    }
    check_everywhere(cases);
  }

  TEST_CASE("FP8 keeps the small terms of a long row") {
    check_output(
        {.dtype = DType::e4m3, .queries = 256, .keys = 65536, .qk_size = 128, .v_size = 128},
        {.inputs = {{"q", {0}}, {"v", {1.875}}, {"v_scale", {1}}}},
        [](const std::vector<double>& o) { CHECK(o.front() == doctest::Approx(1.875).epsilon(0.01)); });
  }

  TEST_CASE("merging, and ops on both sides of attention, are right") {
    std::vector<KernelCase> cases;
    for (const bool base_2 : {false, true}) {
      Graph graph("two sets of keys");
      const Value q = graph.mul(graph.input("q", DType::bf16, {2, 50, 4, 72}), graph.constant(2));
      const auto attend = [&](const std::string& name, int keys, Causal causal) -> MergedAttention {
        const Value k = graph.input("k" + name, DType::bf16, {2, keys, 2, 72});
        const Value v = graph.input("v" + name, DType::bf16, {2, keys, 2, 72});
        const AttentionResult result = graph.sdpa(q, k, v, {.causal = causal, .lse_base2 = base_2});
        return {result.o, result.lse};
      };
      const MergedAttention prefix = attend("0", 300, none);
      const MergedAttention merged = graph.sdpa_merge(prefix, attend("1", 20, bottom_right), base_2);
      graph.output("o", merged.o, DType::bf16);
      graph.output("lse", merged.lse, DType::f32);
      graph.output("gated", graph.silu(prefix.o), DType::f16);
      cases.push_back({graph});
    }
    check_everywhere(cases);
  }
}

}  // namespace kiln::test
