// Builds the task and the kernel for a call.
#include "jit/reference/call.h"

#include "jit/compile/functions.h"
#include "jit/reference/device/call.cuh"
#include "jit/support/fail.h"

namespace kiln::reference {

static_assert(most_operands == max_function_operands);

float user_function(const float (&/*operands*/)[most_operands]) {
  fail(ErrorCode::unsupported, "the reference needs a GPU to call a device function");
}

void evaluate_call(Processor& processor, const DeviceFunction& function, std::span<const Array> operands,
                   const Array& result) {
  Call task{.count = static_cast<int>(operands.size()), .result = result};
  for (int i = 0; i < task.count; ++i) task.operands[i] = broadcast(operands[i], extents_of(result));
  const CalledFunction called{function, operands.size()};
  processor.run(task, result.count(), &called);
}

KernelSource source_of(const CalledFunction& function, Arch arch) {
  constexpr std::string_view text = R"(#include "jit/reference/device/call.cuh"
namespace kiln::reference {{
float user_function(const float (&operands)[most_operands]) {{ return {}(operands); }}
extern "C" __global__ void __launch_bounds__(block_threads)
kiln_reference_Call(const __grid_constant__ Job<Call> job) {{
  run_job(job);
}}
}}
)";
  return {"kiln_reference_Call", fmt::format(text, entry_of(function)), arch, sizeof(Job<Call>), {function}};
}

}  // namespace kiln::reference
