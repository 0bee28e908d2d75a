// A Trial's tensors on the CPU, for tests that play the kernel themselves.
#pragma once

#include <string_view>
#include <vector>

#include "jit/reference/checker.h"

namespace kiln {

using Numbers = std::vector<double>;

struct CpuTrial {
  explicit CpuTrial(const Graph& graph, const TrialOptions& options = {}, List<Dim> dims = {})
      : tensors(cpu, graph, dims, options) {}

  Numbers get(std::string_view name) { return reference::read_values(cpu, tensors.array(name)); }
  // Rounds to the tensor's dtype.
  void put(std::string_view name, const Numbers& numbers) {
    reference::write(cpu, tensors.array(name), numbers);
  }
  Numbers expected(int output = 0) { return reference::read_values(cpu, tensors.expected()[output]); }

  Verdict judge(std::string_view name, const Numbers& numbers) {
    put(name, numbers);
    return tensors.verify();
  }

  reference::CpuProcessor cpu;
  reference::TensorSet tensors;
};

}  // namespace kiln
