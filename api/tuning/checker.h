// Checks plans that have never run on this kind of GPU in a helper process, since a kernel that faults or
// hangs takes its CUDA context with it.
#pragma once

#include <optional>
#include <string>

#include "jit/support/process.h"
#include "kiln/graph.h"

namespace kiln::tuning {

// For one graph at one set of sizes.
class Checker {
 public:
  // The helper takes its plans from the cache in `cache_dir`.
  Checker(const std::string& cache_dir, int device, const Graph& graph, List<Dim> dims);

  // What is wrong with the plan: it faults, does not end within KILN_CHECK_TIMEOUT, or differs from the
  // reference. Throws Error where the trouble is not the plan's, and so there is no verdict.
  std::optional<std::string> fault_of(const std::string& plan);

 private:
  Message opening_;
  std::chrono::milliseconds deadline_;
  std::optional<HelperProcess> helper_;
};

}  // namespace kiln::tuning
