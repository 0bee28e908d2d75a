// Renders the shapes of the wgmma instruction that a kernel uses; ptx/wgmma.cuh says why.
#pragma once

#include "jit/codegen/kernel_builder.h"

namespace kiln {

void declare_wgmma(KernelBuilder& kernel, DType element, int n, std::optional<DType> element_b = {});

}  // namespace kiln
