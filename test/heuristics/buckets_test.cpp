// How sizes fall into buckets.
#include "heuristics/buckets.h"

#include <doctest/doctest.h>

#include <random>
#include <set>

#include "test/support/kernel_cases.h"

namespace kiln::test {

TEST_CASE("a bucket's ranges hold the sizes that were located in it, and its typical ones") {
  Graph graph;
  const Value a = graph.input("a", DType::bf16, {"b", "m", "k"});
  graph.output("c", graph.matmul(a, graph.input("w", DType::bf16, {"k", "n"})), DType::bf16);
  const Buckets buckets(problem_of(graph));
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::int64_t> sizes(4);
    for (std::int64_t& size : sizes) size = static_cast<std::int64_t>(random() % (2U << random() % 20));
    const std::vector<SizeRange> ranges = buckets.ranges(buckets.locate(sizes));
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      REQUIRE((ranges[i].least <= sizes[i] && sizes[i] <= ranges[i].most));
      REQUIRE((ranges[i].least <= ranges[i].typical && ranges[i].typical <= ranges[i].most));
    }
  }
}

TEST_CASE("1 to 8,192 rows make 16 buckets") {
  Graph graph;
  const Value x = graph.input("x", DType::bf16, {"m", 64});
  graph.output("y", graph.matmul(x, graph.input("w", DType::bf16, {64, 64})), DType::bf16);
  const Buckets buckets(problem_of(graph));
  std::set<BucketId> seen;
  for (std::int64_t m = 1; m <= 8192; ++m) seen.insert(buckets.locate({&m, 1}));
  CHECK(seen.size() == 16);
}

TEST_CASE("the size of a pool of pages, and sizes of pointwise ops, have one bucket") {
  Graph graph;
  const Value pool = graph.input("kv", DType::bf16, {"pages", 16, 1, 64});
  const Value q = graph.input("q", DType::bf16, {2, 1, 1, 64});
  graph.output("o",
               graph
                   .sdpa(q, pool, pool,
                         {.seqlens_kv = graph.input("lengths", DType::i32, {2}),
                          .page_table = graph.input("table", DType::i32, {2, 8})})
                   .o,
               DType::bf16);
  graph.output("y", graph.relu(graph.input("x", DType::f32, {"n"})), DType::f32);
  const Buckets buckets(problem_of(graph));
  CHECK(buckets.bounds(0).size() == 1);
  CHECK(buckets.bounds(1).size() == 1);
}

}  // namespace kiln::test
