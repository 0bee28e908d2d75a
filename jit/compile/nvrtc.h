// NVRTC, found and opened on first use.
#pragma once

#include <nvrtc.h>

#include <string>
#include <vector>

namespace kiln {

struct Nvrtc {
  std::string path;
  int major = 0;
  int minor = 0;

  decltype(&nvrtcGetErrorString) error_string = nullptr;
  decltype(&nvrtcCreateProgram) create_program = nullptr;
  decltype(&nvrtcDestroyProgram) destroy_program = nullptr;
  decltype(&nvrtcCompileProgram) compile_program = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size = nullptr;
  decltype(&nvrtcGetProgramLog) log = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size = nullptr;
  decltype(&nvrtcGetCUBIN) cubin = nullptr;
  decltype(&nvrtcGetLTOIRSize) lto_ir_size = nullptr;
  decltype(&nvrtcGetLTOIR) lto_ir = nullptr;
};

// Opens the first of these files that exists. Throws Error (compiler), which lists them, if none does.
Nvrtc open_nvrtc(const std::vector<std::string>& files);

// The file that KILN_NVRTC names, or else the newest among library_files(). A failure is tried again at the
// next call.
const Nvrtc& system_nvrtc();

}  // namespace kiln
