// Evaluates a call of a user's device function, which takes a GPU.
#pragma once

#include <span>

#include "jit/compile/compiler.h"
#include "jit/reference/arrays.h"

namespace kiln::reference {

// Throws Error (unsupported) on the CPU.
void evaluate_call(Processor& processor, const DeviceFunction& function, std::span<const Array> operands,
                   const Array& result);

// The kernel of the task Call.
KernelSource source_of(const CalledFunction& function, Arch arch);

}  // namespace kiln::reference
