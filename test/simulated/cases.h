// Small cases for every engine, with ragged edges on each axis.
#pragma once

#include <vector>

#include "test/support/kernel_cases.h"

namespace kiln::test {

// The profile of the GPU that is present, or simulated.
GpuProfile present_gpu();

// Each leaves out what this GPU has no engine for.
std::vector<KernelCase> small_gemms(const GpuProfile& gpu);
std::vector<KernelCase> small_attention(const GpuProfile& gpu);
// Score and mask functions, dropout, padding and the features of serving. There may be none.
std::vector<KernelCase> extended_attention(const GpuProfile& gpu);
std::vector<KernelCase> small_elementwise(const GpuProfile& gpu);

}  // namespace kiln::test
