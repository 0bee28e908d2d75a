// Plans that call cuBLASLt, against the reference. The host stands in for the library, which it can because a
// simulated GPU's memory is its own. test/gpu/vendor_test.cpp has the real one.
#include <doctest/doctest.h>

#include "api/session/access.h"
#include "jit/launch/machine.h"
#include "jit/vendor/cublaslt/library.h"
#include "test/simulated/planted.h"
#include "test/support/gemms.h"
#include "test/support/scaled_gemms.h"

namespace kiln::test {
namespace {

// For operands in bf16, and sums in f32.
struct HostLibrary : VendorLibrary {
  int version() const override { return 130100; }
  std::vector<std::vector<int>> suggest(const void* /*call*/, int /*most*/) const override { return {}; }

  bool run(const void* untyped, CUstream /*stream*/) const override {
    const auto& call = *static_cast<const cublaslt::Call*>(untyped);
    REQUIRE((DType{call.operand_dtype} == DType::bf16 && DType{call.result_dtype} == DType::f32));
    REQUIRE(call.lda >= (call.transpose_a != 0 ? call.k : call.m));
    REQUIRE(call.ldb >= (call.transpose_b != 0 ? call.n : call.k));
    const auto at = [](const void* matrix, std::int64_t stride, int transposes, int row, int column) {
      const std::int64_t index = transposes != 0 ? row * stride + column : column * stride + row;
      return std::bit_cast<float>(std::uint32_t{static_cast<const std::uint16_t*>(matrix)[index]} << 16);
    };
    for (int i = 0; i < call.m * call.n; ++i) {
      const int row = i % call.m, column = i / call.m;
      float sum = 0;
      for (int k = 0; k < call.k; ++k)
        sum += at(call.a, call.lda, call.transpose_a, row, k) *
               at(call.b, call.ldb, call.transpose_b, k, column);
      static_cast<float*>(call.d)[column * call.ldd + row] = sum;
    }
    ++calls;
    return true;
  }

  mutable int calls = 0;
};

struct LedByLibrary : HostLibrary {
  // Returns how many calls the library got.
  int check(const Graph& graph, List<Dim> dims = {}) {
    calls = 0;
    const Verdict verdict = Trial(graph, dims).check(session.plan(graph));
    CHECK_MESSAGE(verdict.passed, graph.name(), ": ", verdict.message);
    return calls;
  }

  Machine machine{system_driver(), this};
  const Session session = SessionAccess::open({.mode = Mode::best}, machine);
};

}  // namespace

TEST_SUITE("a vendor's lead" * doctest::skip(!simulates(Feature::tcgen05))) {
  TEST_CASE_FIXTURE(LedByLibrary, "Kiln's epilogue follows the library's GEMMs") {
    CHECK(check(gemm_graph({70, 72, 40, "rcr", DType::bf16, DType::f32})) == 1);
    CHECK(check(gemm_graph(
              {.m = 72, .n = 35, .k = 40, .layout = "ccc", .epilogue = mixed_epilogue(72, 35)})) == 1);
    CHECK(check(scaled_graph({.m = 33, .n = 40, .k = 72, .dual = true})) == 2);
  }

  TEST_CASE_FIXTURE(LedByLibrary, "a kernel takes the calls whose rows overlap") {
    Graph graph("any stride");
    const Value x = graph.input("x", DType::bf16, {9, 32}, {"pitch", 1}, {.align = 16});
    graph.output("y", graph.matmul(x, graph.input("w", DType::bf16, {32, 24})), DType::f32);
    for (const int pitch : {40, 32, 8, 0}) CHECK(check(graph, {{"pitch", pitch}}) == (pitch >= 32 ? 1 : 0));
  }
}

}  // namespace kiln::test
