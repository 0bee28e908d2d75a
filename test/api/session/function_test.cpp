// Plans that call device functions: their failures, and their hits.
#include <unistd.h>

#include <cstdlib>

#include "test/api/session/rig.h"
#include "test/support/child.h"
#include "test/support/functions.h"
#include "test/support/products.h"

namespace kiln::test {

TEST_CASE_FIXTURE(Rig, "a broken function is one error, and no other plan is tried") {
  const Graph graph = product_graph({.m = 256, .n = 256, .k = 256, .epilogue = calling({"f", "float f("})});
  REQUIRE(open().explain(graph, {}).plans.size() > 1);
  check_rejects(ErrorCode::compiler, "the function f does not compile",
                [&] { open().plan(graph).prepare({}); });
  CHECK(cache.warnings.empty());
}

// The case runs itself again in a new program, where neither library is open.
TEST_CASE_FIXTURE(Rig, "a hit needs no nvJitLink and nor does source") {
  const auto prepare = [&](const std::string& folder, const Graph& graph) {
    open({.cache_dir = folder}).plan(graph).prepare({{"m", 4}});
  };
  if (const char* warm_cache = std::getenv("KILN_TEST_WARM_CACHE")) {
    const std::string folder = warm_cache;
    prepare(folder, Graph::from_file(folder + "/graph.json"));
    for (const char* library : {"libnvrtc", "libnvJitLink"})
      CHECK_FALSE(mentions(file_bytes("/proc/self/maps"), library));
    setenv("KILN_NVJITLINK", "/nowhere/libnvJitLink.so", 1);
    prepare(folder, chain_of({soft_cap()}));
    check_rejects(ErrorCode::compiler, "the function f is LTO-IR, and nvJitLink was not found",
                  [&] { prepare(folder, chain_of({DeviceFunction{.name = "f", .lto_ir = "bytes"}})); });
    CHECK(cache.warnings.empty());
    set_file_bytes(folder + "/ran", "yes");
    return;
  }
  const Graph graph = chain_of({as_lto_ir(soft_cap())});
  prepare(cache.folder, graph);
  set_file_bytes(cache.folder + "/graph.json", graph.to_json());
  CHECK(Child([&] {
          setenv("KILN_TEST_WARM_CACHE", cache.folder.c_str(), 1);
          execl("/proc/self/exe", "test", "--minimal", "--test-case=a hit needs no nvJitLink*", nullptr);
        }).succeeds());
  CHECK(file_bytes(cache.folder + "/ran") == "yes");
}

}  // namespace kiln::test
