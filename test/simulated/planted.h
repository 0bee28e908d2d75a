// Kernels with a fault planted in their source.
#pragma once

#include <string>

#include "test/support/kernel_cases.h"
#include "test/support/scratch_cache.h"

namespace kiln::test {

// Whether the GPU is a simulated one with this feature.
bool simulates(Feature feature);

// One of the kernels' headers, with a change.
struct Mutation {
  // Of the first place where `right` stands.
  static Mutation replacing(std::string_view header, std::string_view right, std::string_view wrong);

  std::string_view header;
  std::string text;
};

// Stores the case's plan in the cache, with mutated kernels in place of the right ones.
void plant(ScratchCache& cache, const KernelCase& one, const Mutation& mutation);

// What the check or the simulator says of that plan; empty if it passes.
std::string report_on(const KernelCase& one, const Mutation& mutation);

}  // namespace kiln::test
