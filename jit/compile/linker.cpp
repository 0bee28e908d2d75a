// Finds, opens and runs nvJitLink.
#include "jit/compile/linker.h"

#include <dlfcn.h>

#include <cstdint>
#include <memory>

#include "jit/compile/nvrtc.h"
#include "jit/support/fail.h"
#include "jit/support/libraries.h"

namespace kiln {
namespace {

// The part of nvJitLink.h that is used. The header ties its functions to the version of the toolkit, and
// building Kiln does not need it. A result of 0 is success.
struct NvJitLink {
  static constexpr int lto_ir_input = 3;

  struct Output {
    int (*size)(void* link, std::size_t* size);
    int (*bytes)(void* link, void* bytes);
  };

  unsigned major, minor;
  int (*create)(void** link, std::uint32_t option_count, const char* const* options);
  int (*destroy)(void** link);
  int (*add_data)(void* link, int input_type, const void* data, std::size_t size, const char* name);
  int (*complete)(void* link);
  Output cubin, ptx, errors, information;
};

std::vector<std::string> linker_files(const Nvrtc& nvrtc) {
  const std::string name = fmt::format("libnvJitLink.so.{}", nvrtc.major);
  std::vector<std::string> files = library_files("KILN_NVJITLINK", {name.c_str()});
  if (files.size() == 1) return files;
  // It must be as new as NVRTC, so NVRTC's neighbour comes first. CUDA 12's wheels have a folder for each.
  const std::string beside = nvrtc.path.substr(0, nvrtc.path.rfind('/') + 1);
  files.insert(files.begin(), {beside + name, beside + "../../nvjitlink/lib/" + name});
  return files;
}

NvJitLink bind_linker(void* library, int major) {
  const auto require = [&]<class Function>(Function& function, std::string_view name, bool versioned = true) {
    const std::string symbol =
        versioned ? fmt::format("__nvJitLink{}_{}_0", name, major) : fmt::format("nvJitLink{}", name);
    function = reinterpret_cast<Function>(dlsym(library, symbol.c_str()));
    if (function == nullptr)
      fail(ErrorCode::compiler, "the library taken for nvJitLink is not that of CUDA {}: it has no {}", major,
           symbol);
  };
  const auto require_output = [&](NvJitLink::Output& output, std::string_view name) {
    require(output.size, fmt::format("Get{}Size", name));
    require(output.bytes, fmt::format("Get{}", name));
  };
  NvJitLink linker{};
  int (*version)(unsigned*, unsigned*) = nullptr;
  require(version, "Version", false);
  require(linker.create, "Create");
  require(linker.destroy, "Destroy");
  require(linker.add_data, "AddData");
  require(linker.complete, "Complete");
  require_output(linker.cubin, "LinkedCubin");
  require_output(linker.ptx, "LinkedPtx");
  require_output(linker.errors, "ErrorLog");
  require_output(linker.information, "InfoLog");
  version(&linker.major, &linker.minor);
  return linker;
}

NvJitLink open_linker(const Nvrtc& nvrtc) {
  void* library = open_library(linker_files(nvrtc),
                               {"nvJitLink", "nvidia-nvjitlink", "KILN_NVJITLINK", ErrorCode::compiler});
  return bind_linker(library, nvrtc.major);
}

const NvJitLink& system_linker() {
  static const NvJitLink linker = open_linker(system_nvrtc());
  return linker;
}

std::string fetch_output(void* link, const NvJitLink::Output& output) {
  std::size_t size = 0;
  if (output.size(link, &size) != 0 || size == 0) return {};
  std::string bytes(size, '\0');
  return output.bytes(link, bytes.data()) == 0 ? bytes : std::string();
}

}  // namespace

std::string linker_version() {
  return fmt::format("nvJitLink {}.{}", system_linker().major, system_linker().minor);
}

LinkResult link_modules(std::span<const std::string_view> modules, std::string_view entry, Arch arch,
                        LinkTo output) {
  const NvJitLink& linker = system_linker();
  const std::string target = fmt::format("-arch={}", arch_name(arch));
  const std::string kernel = fmt::format("-kernels-used={}", entry);
  // With its own cache it would start the driver.
  std::vector<const char*> options{target.c_str(), kernel.c_str(), "-lto", "-no-cache", "-Xptxas=-v"};
  if (output == LinkTo::unoptimised_ptx) options.insert(options.end(), {"-ptx", "-O0"});

  void* link = nullptr;
  int status = linker.create(&link, static_cast<std::uint32_t>(options.size()), options.data());
  if (link == nullptr)
    fail(ErrorCode::compiler, "{} failed to start, with code {}", linker_version(), status);
  const std::unique_ptr<void*, decltype(linker.destroy)> owner(&link, linker.destroy);
  for (const std::string_view module : modules) {
    if (status == 0)
      status = linker.add_data(link, NvJitLink::lto_ir_input, module.data(), module.size(), "");
  }
  if (status == 0) status = linker.complete(link);

  LinkResult result{fetch_output(link, linker.errors) + fetch_output(link, linker.information)};
  std::erase(result.log, '\0');
  if (status != 0) {
    result.log +=
        fmt::format("{}({} gave code {})", result.log.ends_with('\n') ? "" : "\n", linker_version(), status);
  } else {
    result.code = fetch_output(link, output == LinkTo::cubin ? linker.cubin : linker.ptx);
  }
  return result;
}

}  // namespace kiln
