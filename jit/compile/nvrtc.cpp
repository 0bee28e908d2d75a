// Finds and opens NVRTC.
#include "jit/compile/nvrtc.h"

#include <dlfcn.h>

#include "jit/support/fail.h"

namespace kiln {
namespace {

constexpr LibrarySource nvrtc_source{"NVRTC", "nvidia-cuda-nvrtc", "KILN_NVRTC", ErrorCode::compiler};

std::pair<int, int> checked_version(const Library& library) {
  const decltype(&nvrtcVersion) read_version = library.find("nvrtcVersion");
  int major = 0, minor = 0;
  read_version(&major, &minor);
  if (major < 12)
    fail(ErrorCode::compiler, "{} is NVRTC {}.{}, but Kiln needs 12 or later", library.path(), major, minor);
  return {major, minor};
}

}  // namespace

Nvrtc::Nvrtc(const std::vector<std::string>& files)
    : library(nvrtc_source, files), version(checked_version(library)) {
  // NVRTC asks the loader for its builtins by bare name, which finds a library that is already open.
  const std::string builtins = fmt::format("libnvrtc-builtins.so.{}.{}", version.first, version.second);
  if (dlopen(library.beside(builtins).c_str(), RTLD_NOW) == nullptr &&
      dlopen(builtins.c_str(), RTLD_NOW) == nullptr)
    fail(ErrorCode::compiler, "{} needs {} beside it", library.path(), builtins);
}

const Nvrtc& system_nvrtc() {
  // Never destroyed: other threads may compile while the process exits.
  static const Nvrtc& nvrtc = *new Nvrtc(library_files(nvrtc_source, {"libnvrtc.so.13", "libnvrtc.so.12"}));
  return nvrtc;
}

}  // namespace kiln
