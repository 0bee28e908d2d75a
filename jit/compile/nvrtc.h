// NVRTC, found and opened on first use, and one run of it.
#pragma once

#include <nvrtc.h>
#include <string>
#include <utility>
#include <vector>
#include "jit/support/libraries.h"
#include "jit/target/gpu_profile.h"
#include "kernel_src/embedded.h"

namespace kiln {

struct Nvrtc {
  // Opens the first of these files that exists. Throws Error (compiler), which lists them, if none does.
  explicit Nvrtc(const std::vector<std::string>& files);

  const Library library;
  const std::pair<int, int> version;  // checked before the functions, some of which an old library lacks

  decltype(&nvrtcGetErrorString) error_string = library.find("nvrtcGetErrorString");
  decltype(&nvrtcCreateProgram) create_program = library.find("nvrtcCreateProgram");
  decltype(&nvrtcDestroyProgram) destroy_program = library.find("nvrtcDestroyProgram");
  decltype(&nvrtcCompileProgram) compile_program = library.find("nvrtcCompileProgram");
  decltype(&nvrtcGetProgramLogSize) log_size = library.find("nvrtcGetProgramLogSize");
  decltype(&nvrtcGetProgramLog) log = library.find("nvrtcGetProgramLog");
  decltype(&nvrtcGetCUBINSize) cubin_size = library.find("nvrtcGetCUBINSize");
  decltype(&nvrtcGetCUBIN) cubin = library.find("nvrtcGetCUBIN");
  decltype(&nvrtcGetLTOIRSize) lto_ir_size = library.find("nvrtcGetLTOIRSize");
  decltype(&nvrtcGetLTOIR) lto_ir = library.find("nvrtcGetLTOIR");
};

// The file that KILN_NVRTC names, or else the newest among library_files(). A failure is tried again at the
// next call.
const Nvrtc& system_nvrtc();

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
