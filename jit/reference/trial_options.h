// What inputs a check of a graph runs on, and what it finds.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kiln {

// How a grouped GEMM's rows are dealt. `uneven` leaves some groups empty and some rows spare, and `skewed`
// gives group i a share of 1 / (i + 1).
enum class GroupSizes { uneven, even, skewed };

struct TrialOptions {
  std::uint64_t seed = 1;
  // Contents for these inputs, in row-major order, instead of random ones. One number fills the tensor.
  std::map<std::string, std::vector<double>> inputs = {};
  GroupSizes groups = GroupSizes::uneven;
  bool full_sequences = false;  // every sequence uses all the keys that it has room for
  // Holds FP8 attention to the tighter bound of a kernel that keeps P in f16.
  bool p_in_f16 = false;
};

struct Verdict {
  bool passed = false;
  double worst = 0;     // the largest error of any element, as a fraction of what is allowed for it
  std::string message;  // the first fault: the tensor, the index, the value and the value expected
};

}  // namespace kiln
