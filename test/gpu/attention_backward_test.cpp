// The backward engines against the reference, element by element. -tc='backward: *<hopper>' picks one engine.
#include <doctest/doctest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>
#include <tuple>

#include "jit/reference/processor.h"
#include "jit/support/hash.h"
#include "kiln/session.h"
#include "test/gpu/draws.h"
#include "test/support/backward_case.h"
#include "test/support/child.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

using enum Causal;

// Each engine, and the mode in which the rule offers it on Hopper.
struct Hopper {
  static constexpr const char* name = "hopper_backward";
  static constexpr Mode mode = Mode::own;
};
struct Mma {
  static constexpr const char* name = "mma_backward";
  static constexpr Mode mode = Mode::fallback;
};

// Best first. `dims` gives the values of the graph's symbols.
template <class Engine>
std::vector<std::string> plans_of(const Graph& graph, List<Dim> dims = {}) {
  std::vector<std::string> plans;
  for (const auto& candidate : Session({.gpu = "h100", .mode = Engine::mode}).explain(graph, dims).plans) {
    REQUIRE(candidate.plan.starts_with(Engine::name));
    plans.push_back(candidate.plan);
  }
  return plans;
}

// The rule adds to dQ only for sequences longer than most of these, so half of the cases ask for that plan.
template <class Engine>
KernelCase on(const BackwardCase& one, const TrialOptions& options = {}) {
  const Graph graph = one.graph();
  const std::vector<std::string> plans = plans_of<Engine>(graph);
  const auto adds = [](const std::string& plan) { return plan.find("add_dq=1") != std::string::npos; };
  const auto adding = std::find_if(plans.begin(), plans.end(), adds);
  return {graph, adding != plans.end() && one.kv_heads % 2 == 1 ? *adding : plans.front(), options};
}

class BackwardDraws : Draws {
 public:
  explicit BackwardDraws(unsigned seed) : Draws{std::mt19937(seed)} {}

  // All that may be part of a kernel's source.
  BackwardCase features() {
    BackwardCase one{.dtype = pick(DType::bf16, DType::f16), .wide_results = one_in(6)};
    one.kv_heads = up_to(3);
    one.heads = one.kv_heads * pick(1, 1, 2, 4, 5);
    std::tie(one.qk_size, one.v_size) = head_sizes(8);
    one.packed = one_in(2);
    one.sinks = one_in(4);
    one.deterministic = one_in(2);
    one.options = options();
    return one;
  }

  BackwardCase with_sizes(BackwardCase one) {
    one.batch = up_to(one_in(8) ? 40 : 4);
    const int longest = one.batch > 4 ? 60 : 400;
    one.queries = pick(up_to(8), up_to(longest / 2), up_to(longest));
    one.keys = pick(one.queries, up_to(longest / 2), up_to(2 * longest));
    for (BackwardCase::Gaps& gaps : one.gaps)
      gaps = {one_in(3) ? 0 : 8 * up_to(20), one_in(3) ? 0 : 8 * up_to(200)};
    return one;
  }
};

// Of the compact 16-bit gradients that a trial holds.
std::string digest_of(const Trial& trial) {
  reference::GpuProcessor gpu;
  std::string all;
  for (const TensorView& view : std::span(trial.views()).last(3)) {
    std::string bytes(2 * view.shape[0] * view.stride[0], '\0');
    gpu.download(bytes.data(), static_cast<const reference::u8*>(view.data), bytes.size());
    all += hash_fields({bytes}).hex();
  }
  return all;
}

}  // namespace
}  // namespace kiln::test

TYPE_TO_STRING_AS("hopper", kiln::test::Hopper);
TYPE_TO_STRING_AS("mma", kiln::test::Mma);

namespace kiln::test {

TEST_SUITE("attention_backward" * needs_gpu()) {
  TEST_CASE_TEMPLATE("backward: each feature is right", Engine, Hopper, Mma) {
    std::vector<KernelCase> cases;
    for (const BackwardCase& one : varied_backward_cases()) cases.push_back(on<Engine>(one));
    BackwardDraws draws(1);
    while (cases.size() < 64) cases.push_back(on<Engine>(draws.with_sizes(draws.features())));
    check_on_gpu(cases);
  }

  TEST_CASE_TEMPLATE("backward: the example graph is right", Engine, Hopper, Mma) {
    const Graph graph = Graph::from_file(KILN_SOURCE_DIR "/examples/graphs/attention_backward_packed.json");
    check_on_gpu({{graph, plans_of<Engine>(graph, {{"tokens", 4096}, {"bounds", 9}}).front()}});
  }

  TEST_CASE_TEMPLATE("backward: packed tensors with random strides are right", Engine, Hopper, Mma) {
    BackwardDraws draws(2);
    std::vector<KernelCase> cases;
    for (int kernel = 0; kernel < 12; ++kernel) {
      BackwardCase one = draws.features();
      one.packed = true;
      // Sizes and strides are run-time values, so one plan's kernels serve all the draws.
      const std::string plan = on<Engine>(draws.with_sizes(one)).plan;
      for (int draw = 0; draw < 32; ++draw)
        cases.push_back({draws.with_sizes(one).graph(), plan, {.seed = cases.size()}});
    }
    check_on_gpu(cases);
  }

  TEST_CASE_TEMPLATE("backward: every plan that the rule offers is right over several waves", Engine, Hopper,
                     Mma) {
    std::vector<KernelCase> cases;
    for (const auto& [qk_size, v_size] :
         {std::array{64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}}) {
      for (const bool deterministic : {false, true}) {
        const Graph graph =
            BackwardCase{.batch = 4,
                         .queries = 900,
                         .keys = 1100,
                         .heads = 16,
                         .kv_heads = 8,
                         .qk_size = qk_size,
                         .v_size = v_size,
                         .deterministic = deterministic,
                         .options = {.causal = deterministic == (qk_size < 128) ? none : bottom_right}}
                .graph();
        for (const std::string& plan : plans_of<Engine>(graph)) cases.push_back({graph, plan});
      }
    }
    check_on_gpu(cases);
  }

  TEST_CASE_TEMPLATE("backward: odd head sizes and counts and 64-bit offsets are right", Engine, Hopper,
                     Mma) {
    std::vector<KernelCase> cases;
    for (const int size : {8, 40, 72, 80, 96, 112}) {
      cases.push_back(on<Engine>(
          {.queries = 129, .keys = 129, .heads = 3, .kv_heads = 3, .qk_size = size, .v_size = size}));
    }
    cases.push_back(
        on<Engine>({.queries = 2, .keys = 3, .heads = 70000, .kv_heads = 70000, .qk_size = 8, .v_size = 8}));
    cases.push_back(on<Engine>({.queries = 2, .keys = 300, .heads = 200}));
    check_on_gpu(cases);
    // Each such tensor spans 10 GB, so they take turns.
    for (const int first : {0, 1, 2, 3}) {
      BackwardCase far{.queries = 160, .keys = 160};
      far.gaps[first].token = far.gaps[first + 4].token = (1 << 25) - 64;
      check_on_gpu({on<Engine>(far)});
    }
  }

  TEST_CASE_TEMPLATE("backward: empty sequences and extreme scores are right", Engine, Hopper, Mma) {
    std::vector<KernelCase> cases;
    for (const bool deterministic : {false, true}) {
      // The tokens past the last offsets hold NaN.
      cases.push_back(
          on<Engine>({.batch = 3, .queries = 2, .keys = 4, .packed = true, .deterministic = deterministic},
                     {.inputs = {{"cu_q", {0, 0, 1, 4}}, {"cu_kv", {0, 5, 9, 9}}}}));
      cases.push_back(on<Engine>(
          {.batch = 2, .queries = 32, .keys = 32, .heads = 4, .packed = true, .deterministic = deterministic},
          {.inputs = {{"cu_q", {5, 20, 48}}, {"cu_kv", {3, 20, 48}}}}));
      for (const auto& [batch, queries, keys] : {std::array{0, 3, 3}, {3, 0, 3}, {3, 3, 0}}) {
        for (const bool packed : {false, true}) {
          cases.push_back(on<Engine>({.batch = batch,
                                      .queries = queries,
                                      .keys = keys,
                                      .heads = 2,
                                      .packed = packed,
                                      .sinks = true,
                                      .deterministic = deterministic}));
        }
      }
    }
    for (const DType dtype : {DType::f16, DType::bf16}) {
      // Every scaled score is -120.
      for (const auto& [queries, keys] : {std::pair{64, 64}, {192, 192}, {1, 128}, {70, 100}}) {
        cases.push_back(on<Engine>({.dtype = dtype, .queries = queries, .keys = keys},
                                   {.inputs = {{"q", {-5}}, {"k", {3}}}}));
      }
      cases.push_back(on<Engine>({.dtype = dtype, .queries = 192, .keys = 700, .options = {.scale = 6}}));
    }
    check_on_gpu(cases);
  }

  TEST_CASE_TEMPLATE("backward: each gradient is right when it is the only one", Engine, Hopper, Mma) {
    std::vector<KernelCase> cases;
    for (int output = 0; output < 4; ++output) {
      for (const bool deterministic : {false, true}) {
        cases.push_back(on<Engine>({.batch = 2,
                                    .queries = 150,
                                    .keys = 200,
                                    .heads = 4,
                                    .kv_heads = 2,
                                    .sinks = true,
                                    .deterministic = deterministic,
                                    .only_output = output}));
      }
    }
    check_on_gpu(cases);
  }

  TEST_CASE("backward: the plans of other GPUs are right") {
    BackwardDraws draws(3);
    for (const char* gpu : other_gpus) {
      std::vector<KernelCase> cases;
      for (const auto& [qk_size, v_size] :
           {std::array{64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}}) {
        BackwardCase one = draws.features();
        one.batch = 3;
        one.queries = 500;
        one.keys = 700;
        one.heads *= 8;
        one.kv_heads *= 8;
        one.qk_size = qk_size;
        one.v_size = v_size;
        cases.push_back({one.graph()});
      }
      check_on_gpu(cases, gpu);
    }
  }

  TEST_CASE_TEMPLATE("backward: split heads are right under a cap on SMs", Engine, Hopper, Mma) {
    Graph graph = BackwardCase{.queries = 1024, .keys = 1024, .heads = 8, .kv_heads = 2}.graph();
    graph.set_constraints({.max_sms = 32});
    check_on_gpu(on_each({graph}, plans_of<Engine>(graph)));
  }

  TEST_CASE("backward: a KV head's query heads may be split unevenly") {
    const Graph graph =
        BackwardCase{.batch = 2, .queries = 300, .keys = 400, .heads = 14, .kv_heads = 2}.graph();
    check_on_gpu(on_each(
        {graph}, {"hopper_backward[split=2]", "hopper_backward[add_dq=0,split=5]", "mma_backward[split=3]"}));
  }

  TEST_CASE("backward: dense tensors may have any layout and alignment") {
    std::vector<KernelCase> cases;
    for (const bool deterministic : {false, true}) {
      for (const int gap : {1, 2, 4}) {
        BackwardCase one{.batch = 2, .queries = 70, .keys = 150, .heads = 2, .deterministic = deterministic};
        one.gaps.fill({.head = gap});
        cases.push_back({one.graph()});
      }
    }
    Graph graph("transposed");
    const std::vector<Size> stride{72 * 90, 1, 0, 90};
    const auto rows = [&](const char* name) { return graph.input(name, DType::f16, {2, 90, 1, 72}, stride); };
    const Value q = rows("q"), k = rows("k"), v = rows("v"), o = rows("o"), d_o = rows("do");
    const Value lse = graph.input("lse", DType::f32, {2, 1, 90}, {1, 0, 2});
    const AttentionGradients gradients = graph.sdpa_backward(q, k, v, o, d_o, lse);
    for (const auto& [name, value] :
         {std::pair{"dq", gradients.dq}, {"dk", gradients.dk}, {"dv", gradients.dv}})
      graph.output(name, value, DType::f16, {.stride = stride});
    cases.push_back({graph});
    check_on_gpu(cases);
  }

  TEST_CASE("backward: a graph may hold both passes and ops around them") {
    Graph graph("both passes");
    const auto rows = [&](const char* name, int length, int heads) {
      return graph.input(name, DType::bf16, {2, length, heads, 64});
    };
    const Value q = rows("q", 150, 4), k = rows("k", 200, 2), v = rows("v", 200, 2);
    const Value d_o = graph.mul(rows("do", 150, 4), graph.constant(0.5));
    const AttentionResult forward = graph.sdpa(q, k, v, {.causal = bottom_right});
    const AttentionGradients gradients =
        graph.sdpa_backward(q, k, v, forward.o, d_o, forward.lse, {.causal = bottom_right});
    graph.output("dq", graph.add(gradients.dq, q), DType::bf16);
    graph.output("dkv", graph.add(gradients.dk, gradients.dv), DType::f16);
    check_on_gpu({{graph}});
  }

  TEST_CASE_TEMPLATE("backward: deterministic runs give the same bits in two processes", Engine, Hopper,
                     Mma) {
    const KernelCase one = on<Engine>({.queries = 2048,
                                       .keys = 2048,
                                       .heads = 8,
                                       .kv_heads = 2,
                                       .qk_size = 128,
                                       .v_size = 128,
                                       .deterministic = true,
                                       .options = {.causal = top_left}});
    const Plan plan = Session().plan(one.graph, {one.plan});
    Trial trial(one.graph, {});
    const Verdict verdict = trial.check(plan);
    REQUIRE_MESSAGE(verdict.passed, verdict.message);
    const std::string digest = digest_of(trial);
    for (int run = 0; run < 30; ++run) {
      REQUIRE(trial.check(plan).passed);
      REQUIRE(digest_of(trial) == digest);
    }

    // A forked process cannot use CUDA, so the second one runs this test afresh, and is told the digest.
    constexpr const char* variable = "KILN_TEST_DIGEST";
    if (const char* first = std::getenv(variable)) {
      CHECK(digest == first);
      return;
    }
    const std::string filter = std::string("-tc=") + doctest::getContextOptions()->currentTest->m_name;
    CHECK(Child([&] {
            setenv(variable, digest.c_str(), 1);
            REQUIRE(execl("/proc/self/exe", "test_gpu", filter.c_str(), "--minimal", nullptr) != -1);
          }).succeeds());
  }
}

}  // namespace kiln::test
