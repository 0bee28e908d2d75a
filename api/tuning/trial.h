// Runs a graph on the GPU with random inputs, to check it against the reference and to time it. It serves
// `kiln run`, the GPU tests and the benchmarks.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kiln/plan.h"

namespace kiln {

// How a grouped product's rows are dealt. `uneven` leaves some groups empty and some rows spare, and `skewed`
// gives group i a share of 1 / (i + 1).
enum class GroupSizes { uneven, even, skewed };

struct TrialOptions {
  std::uint64_t seed = 1;
  // Contents for these inputs, in row-major order, instead of random ones. One number fills the tensor.
  std::map<std::string, std::vector<double>> inputs = {};
  GroupSizes groups = GroupSizes::uneven;
  bool full_sequences = false;  // every sequence uses all the keys that it has room for
  // Holds FP8 attention to the tighter bound of a kernel that keeps its weights in f16.
  bool wide_weights = false;
};

struct Verdict {
  bool passed = false;
  double worst = 0;     // the largest error of any element, as a fraction of what is allowed for it
  std::string message;  // the first fault: the tensor, the index, the value and the value expected
};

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
