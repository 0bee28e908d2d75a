// Plans that share out a bucket's rows among kernels.
#include <doctest/doctest.h>

#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"

namespace kiln::test {
namespace {

Graph linear(std::int64_t rows) {
  Graph graph("linear");
  const Value x = graph.input("x", DType::bf16, {"m", 4096});
  graph.output("y", graph.matmul(x, graph.input("w", DType::bf16, {4096, 4096}, {1, 4096})), DType::bf16);
  graph.set_dims("m", {rows});
  return graph;
}

}  // namespace

TEST_CASE("a bucket's first rows get another tile than its last") {
  const std::string name = ranked_plans(linear(600)).at(0);
  const PlanSpec plan = PlanSpec::parse(name);
  CHECK(plan.name() == name);
  REQUIRE_FALSE(plan.pieces.empty());
  CHECK(plan.pieces.front().most_rows < 1024);
  CHECK(plan.pieces.front().choice != plan.choices.at(0));
}

TEST_CASE("one kernel of a plan runs at any number of rows") {
  const Variant variant =
      emit_for(linear(1), "hopper_split<=40|hopper_gemm[m=64,n=64]<=100|hopper_gemm").variant;
  REQUIRE(variant.steps.size() == 3);
  for (std::int64_t rows = 1; rows <= 200; ++rows) {
    const std::size_t expected = rows <= 40 ? 0 : rows <= 100 ? 1 : 2;
    for (std::size_t step = 0; step < 3; ++step)
      CHECK((variant.steps[step].shape.grid[2].evaluate({&rows, 1}) > 0) == (step == expected));
  }
}

TEST_CASE("pieces are in order, and only a free GEMM has them") {
  for (const char* name : {"hopper_gemm|hopper_split", "hopper_gemm<=0|hopper_split",
                           "hopper_gemm<=9|hopper_gemm<=9|hopper_split"})
    CHECK_THROWS_WITH_AS(PlanSpec::parse(name), doctest::Contains("more rows than the one before"), Error);
  Graph invariant = linear(600);
  invariant.set_constraints({.batch_invariant = true});
  CHECK(PlanSpec::parse(ranked_plans(invariant).at(0)).pieces.empty());
  CHECK_THROWS_WITH_AS(emit_for(linear(1), "hopper_gemm<=600|cublaslt"), doctest::Contains("share out rows"),
                       Error);
  CHECK_THROWS_WITH_AS(emit_for(invariant, "hopper_gemm<=600|hopper_gemm"),
                       doctest::Contains("no constraints"), Error);
}

}  // namespace kiln::test
