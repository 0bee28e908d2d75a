// What warming a model costs is mostly the number of its kernels.
#include <doctest/doctest.h>

#include <set>

#include "api/session/request.h"
#include "jit/engines/emit.h"
#include "kiln/session.h"
#include "test/api/model/examples.h"

namespace kiln::model {

TEST_CASE("Llama needs at most 80 kernels for up to 8,192 tokens") {
  const Session session({.gpu = "h100"});
  std::set<std::string> kernels;
  for (const Graph& graph : derive_workload(example(llama), {}).graphs) {
    const Request request(graph, "");
    const Problem problem = canonicalize(request.def()).problem;
    const std::vector<std::string>& names = request.def().symbols;
    std::vector<std::vector<std::int64_t>> choices;
    for (const auto& axis : request.bucketed()) choices.push_back(graph.dims().at(names[axis.symbol]));
    for_each_combination(request, choices, std::vector<std::int64_t>(names.size()), [&](Values symbols) {
      std::vector<Dim> dims(names.size());
      for (std::size_t i = 0; i < names.size(); ++i) dims[i] = {names[i], symbols[i]};
      const std::string best = session.explain(graph, dims).plans.at(0).plan;
      for (const KernelSource& source : emit_plan(problem, gpu_named("h100"), best).sources)
        kernels.insert(source.text);
    });
  }
  CHECK(kernels.size() <= 80);
}

}  // namespace kiln::model
