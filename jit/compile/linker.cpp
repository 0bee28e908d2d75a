// Finds, opens and runs nvJitLink.
#include "jit/compile/linker.h"

#include <cstdint>
#include <memory>

#include "jit/compile/nvrtc.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

constexpr LibrarySource linker_source{"nvJitLink", "nvidia-nvjitlink", "KILN_NVJITLINK", ErrorCode::compiler};

std::vector<std::string> linker_files() {
  const Nvrtc& nvrtc = system_nvrtc();
  const std::string name = fmt::format("libnvJitLink.so.{}", nvrtc.version.first);
  std::vector<std::string> files = library_files(linker_source, {name.c_str()});
  if (files.size() == 1) return files;
  // It must be as new as NVRTC, so NVRTC's neighbour comes first. CUDA 12's wheels have a folder for each.
  files.insert(files.begin(),
               {nvrtc.library.beside(name), nvrtc.library.beside("../../nvjitlink/lib/" + name)});
  return files;
}

// The part of nvJitLink.h that is used. The header ties its functions to the version of the toolkit, and
// building Kiln does not need it. A result of 0 is success.
struct NvJitLink {
  static constexpr int lto_ir_input = 3;

  struct Output {
    int (*size)(void* link, std::size_t* size);
    int (*bytes)(void* link, void* bytes);
  };

  Library::Function find(const std::string& name) const {
    return library.find(fmt::format("__nvJitLink{}_{}_0", name, system_nvrtc().version.first));
  }
  Output find_output(const std::string& name) const {
    return {find("Get" + name + "Size"), find("Get" + name)};
  }

  const Library library{linker_source, linker_files()};
  int (*version)(unsigned* major, unsigned* minor) = library.find("nvJitLinkVersion");
  int (*create)(void** link, std::uint32_t option_count, const char* const* options) = find("Create");
  int (*destroy)(void** link) = find("Destroy");
  int (*add_data)(void* link, int input_type, const void* data, std::size_t size,
                  const char* name) = find("AddData");
  int (*complete)(void* link) = find("Complete");
  Output cubin = find_output("LinkedCubin");
  Output ptx = find_output("LinkedPtx");
  Output errors = find_output("ErrorLog");
  Output information = find_output("InfoLog");
};

const NvJitLink& system_linker() {
  // Never destroyed, like NVRTC.
  static const NvJitLink& linker = *new NvJitLink;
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
  unsigned major = 0, minor = 0;
  system_linker().version(&major, &minor);
  return fmt::format("nvJitLink {}.{}", major, minor);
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
