// Runs a graph on the GPU with random inputs, to check it against the reference and to time it. It serves
// `kiln run`, the GPU tests and the benchmarks.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "jit/reference/trial_options.h"
#include "kiln/plan.h"

namespace kiln {

// One set of tensors for a graph at concrete sizes, on the current device. Each lies at exactly its declared
// alignment, between guard bytes, and its gaps hold NaN. Lengths, offsets and page tables are valid ones.
class Trial {
 public:
  Trial(const Graph& graph, List<Dim> dims, const TrialOptions& options = {});
  ~Trial();

  // Restores the inputs, poisons the outputs and the workspace, runs the plan, and waits for it.
  void run(const Plan& plan);
  // As run(), and compares every element with the reference, which is computed once. Inputs, gaps and guards
  // must be unchanged.
  Verdict check(const Plan& plan);

  // Whether all the plans give the first one's outputs, but for rounding. It needs no reference, and so takes
  // far less time and memory than check().
  bool agree(List<Plan> plans);

  // Microseconds for one run of each plan: medians over alternating replays of CUDA graphs that rotate
  // among copies of the tensors, together larger than L2.
  std::vector<double> time(List<Plan> plans, double budget_ms_each = 30);

  // For tests that launch by themselves: reset(), launch on views() and stream(), then verify() or read().
  void reset();
  Verdict verify();
  const std::vector<TensorView>& views() const;
  std::vector<const void*> addresses() const;
  Stream stream() const;
  Workspace workspace(std::size_t bytes);
  // A tensor's elements in row-major order.
  std::vector<double> read(std::string_view tensor);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kiln
