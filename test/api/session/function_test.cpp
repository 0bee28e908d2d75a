// Plans that call device functions: their failures, and their hits.
#include <cstdlib>

#include "test/api/session/rig.h"
#include "test/support/functions.h"
#include "test/support/gemms.h"

namespace kiln::test {

TEST_CASE_FIXTURE(Rig, "a broken function is one error, and no other plan is tried") {
  const Graph graph = gemm_graph({.m = 256, .n = 256, .k = 256, .epilogue = calling({"f", "float f("})});
  REQUIRE(open().explain(graph, {}).plans.size() > 1);
  check_rejects(ErrorCode::compiler, "the function f does not compile",
                [&] { open().plan(graph).prepare({}); });
  CHECK(cache.warnings.empty());
}

TEST_CASE_FIXTURE(Rig, "a hit needs no nvJitLink and nor does source") {
  const auto prepare = [&](const std::string& folder, const Graph& graph) {
    open({.cache_dir = folder}).plan(graph).prepare({{"m", 4}});
  };
  const auto fill = [&] {
    const Graph graph = chain_of({as_lto_ir(soft_cap())});
    prepare(cache.folder, graph);
    set_file_bytes(cache.folder + "/graph.json", graph.to_json());
  };
  across_programs("a hit needs no nvJitLink*", fill, [&](const std::string& folder) {
    setenv("KILN_LIBEXEC", "/nowhere", 1);
    prepare(folder, Graph::from_file(folder + "/graph.json"));
    unsetenv("KILN_LIBEXEC");
    setenv("KILN_NVJITLINK", "/nowhere/libnvJitLink.so", 1);
    prepare(folder, chain_of({soft_cap()}));
    check_rejects(ErrorCode::compiler, "the function f is LTO-IR, and nvJitLink was not found",
                  [&] { prepare(folder, chain_of({DeviceFunction{.name = "f", .lto_ir = "bytes"}})); });
  });
}

}  // namespace kiln::test
