// Names an algorithm of cuBLASLt as a plan.
#pragma once

#include "jit/engines/engine.h"
#include "jit/launch/vendor.h"

namespace kiln {

Choice cublaslt_choice(int version, const VendorAlgorithm& algorithm);

}  // namespace kiln
