// The candidates that only cuBLASLt itself can name.
#pragma once

#include <string>
#include <vector>

#include "api/session/request.h"
#include "jit/launch/machine.h"

namespace kiln::tuning {

// `own` with each product that the library covers handed to it: the nth plan takes the nth algorithm that it
// suggests for these sizes. Opens the library only if it covers a product, and then throws KernelRefused if
// it is missing.
std::vector<std::string> vendor_plans(Machine& machine, const Request& request, Values symbols,
                                      const GpuProfile& gpu, const std::string& own);

}  // namespace kiln::tuning
