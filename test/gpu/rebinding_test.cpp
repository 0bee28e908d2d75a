// Every flavour of GEMM has a full parameter table, so the bare path serves it.
#include <doctest/doctest.h>

#include "api/tuning/trial.h"
#include "jit/support/format.h"
#include "kiln/session.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {

TEST_CASE("each example GEMM gives the same bits when rebound and resized" * needs_gpu()) {
  const Session session;
  for (const std::string_view name :
       {"swiglu", "fp8_block", "mxfp4", "dual_quantize", "experts", "device_function"}) {
    const Graph graph = Graph::from_file(fmt::format(KILN_SOURCE_DIR "/examples/graphs/{}.json", name));
    Launch launch = session.plan(graph).prepare({{"m", 64}});
    const Plan plan = session.plan(graph, {launch.name()});
    for (const int m : {64, 133, 5}) {
      INFO(name, " with ", m, " rows on ", launch.name());
      Trial trial(graph, {{"m", m}}, {.seed = static_cast<unsigned>(m)});
      const Verdict verdict = trial.check(plan);
      REQUIRE_MESSAGE(verdict.passed, verdict.message);
      const auto checked = outputs_of(trial, graph);

      launch.resize({{"m", m}});
      const Workspace workspace = trial.workspace(launch.workspace_bytes());
      trial.reset();
      launch.run(trial.addresses(), trial.stream(), workspace);
      CHECK(outputs_of(trial, graph) == checked);
    }
  }
}

}  // namespace kiln::test
