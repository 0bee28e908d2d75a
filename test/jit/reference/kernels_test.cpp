// The reference's tasks as GPU kernels, as far as they can be checked without a GPU.
#include <doctest/doctest.h>

#include "jit/reference/device/tasks.cuh"
#include "jit/reference/processor.h"
#include "jit/support/format.h"

namespace kiln::reference {

// The compiler also holds the size of the host's parameter struct against the cubin's.
TEST_CASE_TEMPLATE("a task compiles, and fits the shared memory of every GPU", Task, Copy, Randomize,
                   PoisonSlots, Compare, Differ, FindWrite, Pointwise, Cast, Reduce, Matmul, Attention, Merge,
                   GradientRows, SinkGradient, AttentionGradient, AttentionWithFunctions,
                   AttentionGradientWithFunctions, Dequantize, AllowRounding, BlockMaximum, Quantize, Iota,
                   Gather, FindWriters, Scatter) {
  constexpr TaskInfo task = task_info<Task>();
  const Compilation compiled = compile(source_of(task, Arch::sm90a));
  CHECK(join(compiled.warnings) == "");
  for (const GpuProfile& gpu : known_gpus()) CHECK(task.shared_bytes <= gpu.block_shared_bytes);
}

}  // namespace kiln::reference
