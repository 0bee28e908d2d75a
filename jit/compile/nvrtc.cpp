// Finds and opens NVRTC.
#include "jit/compile/nvrtc.h"

#include <dlfcn.h>
#include <link.h>

#include "jit/support/fail.h"
#include "jit/support/libraries.h"

namespace kiln {
namespace {

Nvrtc bind(void* library) {
  link_map* mapping = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &mapping);
  Nvrtc nvrtc{.path = mapping->l_name};
  const auto require = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) fail(ErrorCode::compiler, "{} is not NVRTC: it has no {}", nvrtc.path, name);
  };
  decltype(&nvrtcVersion) version = nullptr;
  require(version, "nvrtcVersion");
  require(nvrtc.error_string, "nvrtcGetErrorString");
  require(nvrtc.create_program, "nvrtcCreateProgram");
  require(nvrtc.destroy_program, "nvrtcDestroyProgram");
  require(nvrtc.compile_program, "nvrtcCompileProgram");
  require(nvrtc.log_size, "nvrtcGetProgramLogSize");
  require(nvrtc.log, "nvrtcGetProgramLog");
  require(nvrtc.cubin_size, "nvrtcGetCUBINSize");
  require(nvrtc.cubin, "nvrtcGetCUBIN");
  require(nvrtc.lto_ir_size, "nvrtcGetLTOIRSize");
  require(nvrtc.lto_ir, "nvrtcGetLTOIR");
  version(&nvrtc.major, &nvrtc.minor);
  if (nvrtc.major < 12) {
    fail(ErrorCode::compiler, "{} is NVRTC {}.{}, but Kiln needs 12 or later", nvrtc.path, nvrtc.major,
         nvrtc.minor);
  }
  return nvrtc;
}

// NVRTC asks the loader for its builtins by bare name, which finds a library that is already open.
void open_builtins(const Nvrtc& nvrtc) {
  const std::string name = fmt::format("libnvrtc-builtins.so.{}.{}", nvrtc.major, nvrtc.minor);
  const std::string beside = nvrtc.path.substr(0, nvrtc.path.rfind('/') + 1) + name;
  if (dlopen(beside.c_str(), RTLD_NOW) == nullptr && dlopen(name.c_str(), RTLD_NOW) == nullptr) {
    fail(ErrorCode::compiler, "{} needs {} beside it", nvrtc.path, name);
  }
}

}  // namespace

Nvrtc open_nvrtc(const std::vector<std::string>& files) {
  Nvrtc nvrtc = bind(open_library(files, {"NVRTC", "nvidia-cuda-nvrtc", "KILN_NVRTC", ErrorCode::compiler}));
  open_builtins(nvrtc);
  return nvrtc;
}

const Nvrtc& system_nvrtc() {
  static const Nvrtc nvrtc = open_nvrtc(library_files("KILN_NVRTC", {"libnvrtc.so.13", "libnvrtc.so.12"}));
  return nvrtc;
}

}  // namespace kiln
