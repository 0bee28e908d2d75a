// One run of NVRTC.
#pragma once

#include <string>
#include <vector>

#include "jit/compile/nvrtc.h"
#include "jit/target/gpu_profile.h"
#include "kernel_src/embedded.h"

namespace kiln {

enum class CompileTo { cubin, lto_ir };

std::vector<std::string> compiler_options(Arch arch, CompileTo output);

struct ProgramResult {
  nvrtcResult status;
  std::string log;
  std::string code;  // empty unless it succeeded
};

// `file` is what the log calls the text.
ProgramResult run_nvrtc(const std::string& file, const std::string& text, Arch arch, CompileTo output,
                        const std::vector<EmbeddedHeader>& headers = {});

}  // namespace kiln
