// NVRTC, found and opened on first use, and one run of it.
#include "jit/compile/nvrtc.h"
#include <dlfcn.h>
#include <algorithm>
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

namespace {

class Program {
 public:
  Program(const std::string& file, const std::string& text, const std::vector<EmbeddedHeader>& headers) {
    std::vector<const char*> texts, paths;
    for (const EmbeddedHeader& header : headers) {
      texts.push_back(header.text);
      paths.push_back(header.path);
    }
    check(nvrtc_.create_program(&handle_, text.c_str(), file.c_str(), static_cast<int>(headers.size()),
                                texts.data(), paths.data()));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { nvrtc_.destroy_program(&handle_); }

  nvrtcResult compile(const std::vector<std::string>& options) {
    std::vector<const char*> words(options.size());
    std::transform(options.begin(), options.end(), words.begin(), [](auto& word) { return word.c_str(); });
    return nvrtc_.compile_program(handle_, static_cast<int>(words.size()), words.data());
  }

  std::string log() const {
    std::string text = fetch(nvrtc_.log_size, nvrtc_.log);
    return text.erase(text.find_last_not_of(std::string_view("\n\0", 2)) + 1);
  }
  std::string cubin() const { return fetch(nvrtc_.cubin_size, nvrtc_.cubin); }
  std::string lto_ir() const { return fetch(nvrtc_.lto_ir_size, nvrtc_.lto_ir); }

 private:
  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(ErrorCode::compiler, "NVRTC failed: {}", nvrtc_.error_string(result));
  }

  std::string fetch(decltype(Nvrtc::log_size) get_size, decltype(Nvrtc::log) get_bytes) const {
    std::size_t size = 0;
    check(get_size(handle_, &size));
    std::string bytes(size, '\0');
    check(get_bytes(handle_, bytes.data()));
    return bytes;
  }

  const Nvrtc& nvrtc_ = system_nvrtc();
  nvrtcProgram handle_ = nullptr;
};

}  // namespace

std::vector<std::string> compiler_options(Arch arch, CompileTo output) {
  std::vector<std::string> options{fmt::format("--gpu-architecture={}", arch_name(arch)), "-std=c++20",
                                   "-default-device",
                                   output == CompileTo::cubin ? "--ptxas-options=-v" : "-dlto"};
  const std::pair<int, int> version = system_nvrtc().version;
  // Leaves out textures and the device runtime, which no kernel uses and each compile would parse.
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // From 12.9 NVRTC has a cache of its own, for which it would start the driver.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

ProgramResult run_nvrtc(const std::string& file, const std::string& text, Arch arch, CompileTo output,
                        const std::vector<EmbeddedHeader>& headers) {
  Program program(file, text, headers);
  ProgramResult result{program.compile(compiler_options(arch, output)), program.log()};
  if (result.status == NVRTC_SUCCESS)
    result.code = output == CompileTo::cubin ? program.cubin() : program.lto_ir();
  return result;
}

}  // namespace kiln
