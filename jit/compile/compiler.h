// Turns rendered source into a cubin with NVRTC.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "jit/graph/ops/function.h"
#include "jit/launch/variant.h"
#include "jit/target/gpu_profile.h"
#include "kernel_src/embedded.h"

namespace kiln {

struct KernelSource {
  std::string entry;  // an extern "C" __global__ function that takes one struct
  std::string text;   // may include the embedded headers: #include "ptx/wgmma.cuh"
  Arch arch;
  int param_bytes;  // the size of that struct by its table, to check against the cubin
  std::vector<CalledFunction> functions = {};  // those that the text calls, as functions.h describes
};

// The rest start a helper process, and throw as toolchain.h says.

// "NVRTC 13.0"
std::string compiler_version();

// Covers the source, the headers that it includes at any depth, its functions, the options and the compiler's
// version.
Key kernel_key(const KernelSource& source, std::span<const EmbeddedHeader> headers = embedded_headers());

struct Compilation {
  Kernel kernel;
  std::vector<std::string> warnings;  // from the compiler, ptxas's C75xx among them
};

// Safe to call from several threads. Throws Error (compiler) with the log if the source does not compile.
Compilation compile(const KernelSource& source, std::span<const EmbeddedHeader> headers = embedded_headers());

}  // namespace kiln
