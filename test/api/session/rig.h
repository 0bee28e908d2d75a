// Sessions on the recording driver, and made-up tensors for them.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "api/session/access.h"
#include "test/support/child.h"
#include "test/support/linear.h"
#include "test/support/recorder.h"
#include "test/support/rejection.h"
#include "test/support/scratch_cache.h"

namespace kiln {

inline constexpr Linear layer;

inline const void* tensor_address(int tensor) {
  return fake_address(0x10000000 * std::uintptr_t(tensor + 1));
}

inline Workspace ample_workspace() { return {const_cast<void*>(tensor_address(100)), std::size_t{1} << 40}; }

inline std::vector<TensorView> views_of(const Linear& sizes, std::int64_t m) {
  return {TensorView(tensor_address(0), DType::bf16, {m, sizes.k}),
          TensorView(tensor_address(1), DType::bf16, {sizes.k, sizes.n}, {1, sizes.k}),
          TensorView(tensor_address(2), DType::bf16, {sizes.n}),
          TensorView(tensor_address(3), DType::bf16, {m, sizes.n})};
}

inline std::vector<const void*> addresses_of(const std::vector<TensorView>& views) {
  std::vector<const void*> addresses(views.size());
  for (std::size_t tensor = 0; tensor < views.size(); ++tensor) addresses[tensor] = views[tensor].data;
  return addresses;
}

// y = relu(x) over [m, 64], whose one kernel is quick to compile.
inline Graph rectifier(const Size& x_stride = 64, const InputOptions& options = {}) {
  Graph graph("rectifier");
  graph.output("y", graph.relu(graph.input("x", DType::f32, {"m", 64}, {x_stride, 1}, options)), DType::f32);
  return graph;
}

struct Rig {
  explicit Rig(const VendorLibrary* vendor = nullptr) : recorder(vendor) {}

  // On a cache of its own.
  Session open(SessionOptions options = {}) {
    if (options.cache_dir.empty()) options.cache_dir = cache.folder;
    options.log_level = LogLevel::warning;
    options.log_sink = [this](LogLevel, std::string_view message) { cache.warnings.emplace_back(message); };
    return SessionAccess::open(options, recorder.machine());
  }

  // On a cache that all cases share, to compile each kernel once.
  Plan plan_of(const Graph& graph, const PlanOptions& options = {}) {
    static const ScratchCache shared;
    return open({.cache_dir = shared.folder}).plan(graph, options);
  }

  // Runs `fill` on the cache, and then the same case in a new program, which has opened no library and runs
  // `use` on the cache's folder. `pattern` names the case.
  void across_programs(const std::string& pattern, const auto& fill, const auto& use) {
    if (const char* folder = std::getenv("KILN_TEST_WARM_CACHE")) {
      use(std::string(folder));
      CHECK(cache.warnings.empty());
      set_file_bytes(std::string(folder) + "/ran", "yes");
      return;
    }
    fill();
    CHECK(Child([&] {
            setenv("KILN_TEST_WARM_CACHE", cache.folder.c_str(), 1);
            execl("/proc/self/exe", "test", "--minimal", ("--test-case=" + pattern).c_str(), nullptr);
          }).succeeds());
    CHECK(file_bytes(cache.folder + "/ran") == "yes");
  }

  Recorder recorder;
  ScratchCache cache;
};

}  // namespace kiln
