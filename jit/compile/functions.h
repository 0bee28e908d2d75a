// Joins users' device functions to a kernel: source is pasted after all of Kiln's, and LTO-IR is linked.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jit/graph/ops/function.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

// The fault is a function's, so no other plan would fare better. Its code is `compiler`.
class FunctionError : public Error {
 public:
  explicit FunctionError(const std::string& message) : Error(ErrorCode::compiler, message) {}
};

// The name by which a kernel calls a function: `float NAME(kiln_operands x)`.
std::string entry_of(const DeviceFunction& function);

// Those of `functions` that `text` calls.
std::vector<CalledFunction> functions_called_by(std::string_view text, std::vector<CalledFunction> functions);

// `text`, with the functions' entries declared before it and defined after it.
std::string with_functions(const std::string& text, const std::vector<CalledFunction>& functions);

// The LTO-IR that is to be linked to that, each module once. Throws FunctionError if it needs nvJitLink, and
// that cannot be opened.
std::vector<std::string_view> modules_of(const std::vector<CalledFunction>& functions);

// Builds the functions without a kernel around them, and returns them with the heavy ones marked. Throws
// FunctionError, with the log, for one that does not compile or link or that has the wrong signature.
std::vector<CalledFunction> probe_functions(std::vector<CalledFunction> functions, Arch arch);

}  // namespace kiln
