// kiln-compiler: the helper process that runs NVRTC and nvJitLink for jit/compile/toolchain.cpp.
//
//   request                                                 reply
//   "find nvrtc", file...                                   path, major, minor
//   "find linker", CUDA's major version, file...            path, major, minor
//   "compile", path, output, options, file, text,           log, code
//       (header's path, header's text)...
//   "link", CUDA's major version, path, output, options,    log, code
//       module...
//
// Options are one to a line. An output is named as in the library's functions: "CUBIN" for nvrtcGetCUBIN.
#include <dlfcn.h>
#include <elf.h>
#include <malloc.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <memory>

#include "jit/support/fail.h"
#include "jit/support/hash.h"
#include "jit/support/libraries.h"
#include "jit/support/process.h"

namespace kiln {
namespace {

// Ends each line of `text` in place.
std::vector<const char*> split_options(std::string& text) {
  std::vector<const char*> options{text.c_str()};
  for (char& letter : text) {
    if (letter != '\n') continue;
    letter = '\0';
    options.push_back(&letter + 1);
  }
  return options;
}

// Both libraries give an output through one function for its size and one for its bytes, and 0 is success.
std::string fetch(void* handle, int (*get_size)(void*, std::size_t*), int (*get_bytes)(void*, char*)) {
  std::size_t size = 0;
  if (get_size(handle, &size) != 0 || size == 0) return {};
  std::string bytes(size, '\0');
  return get_bytes(handle, bytes.data()) == 0 ? bytes : std::string();
}

std::string clean_log(std::string log) {
  std::erase(log, '\0');
  return log.erase(log.find_last_not_of('\n') + 1);
}

// KILN_PTX_DIR names a folder that gets each cubin's PTX, under the cubin's hash.
template <class MakePtx>
void keep_ptx(const std::string& cubin, MakePtx make_ptx) {
  const char* folder = std::getenv("KILN_PTX_DIR");
  if (folder == nullptr || *folder == '\0' || !cubin.starts_with(ELFMAG)) return;
  const std::string path = fmt::format("{}/{}.ptx", folder, hash_fields({cubin}).hex());
  // Another helper may write the same file, and the simulator must never read half of one.
  const std::string draft = fmt::format("{}.{}", path, getpid());
  const bool is_written = (std::ofstream(draft) << clean_log(make_ptx()) << std::endl).good();
  if (!is_written || std::rename(draft.c_str(), path.c_str()) != 0)
    fail(ErrorCode::compiler, "KILN_PTX_DIR: cannot write {}; the folder must exist", path);
}

class Nvrtc {
 public:
  explicit Nvrtc(const std::vector<std::string>& files) : library_(nvrtc_source, files) {
    const decltype(&nvrtcVersion) version = library_.find("nvrtcVersion");
    version(&major_, &minor_);
    if (major_ < 12)
      fail(ErrorCode::compiler, "{} is NVRTC {}.{}, but Kiln needs 12 or later", library_.path(), major_,
           minor_);
    // NVRTC asks the loader for its builtins by bare name, which finds a library that is already open.
    const std::string builtins = fmt::format("libnvrtc-builtins.so.{}.{}", major_, minor_);
    if (dlopen(library_.beside(builtins).c_str(), RTLD_NOW) == nullptr &&
        dlopen(builtins.c_str(), RTLD_NOW) == nullptr)
      fail(ErrorCode::compiler, "{} needs {} beside it", library_.path(), builtins);
  }

  Message describe() const { return {library_.path(), std::to_string(major_), std::to_string(minor_)}; }

  // `files` holds each file's name and then its text, the main file first.
  Message compile(const std::string& output, std::string option_lines, const Message& files) const {
    const decltype(&nvrtcCreateProgram) create = library_.find("nvrtcCreateProgram");
    const decltype(&nvrtcDestroyProgram) destroy = library_.find("nvrtcDestroyProgram");
    const decltype(&nvrtcCompileProgram) run = library_.find("nvrtcCompileProgram");
    const decltype(&nvrtcGetErrorString) error_string = library_.find("nvrtcGetErrorString");

    std::vector<const char*> paths, texts;
    for (std::size_t i = 2; i < files.size(); ++i) (i % 2 == 0 ? paths : texts).push_back(files[i].c_str());
    nvrtcProgram program = nullptr;
    nvrtcResult status = create(&program, files.at(1).c_str(), files[0].c_str(),
                                static_cast<int>(texts.size()), texts.data(), paths.data());
    if (status != NVRTC_SUCCESS) fail(ErrorCode::compiler, "NVRTC failed: {}", error_string(status));
    const std::unique_ptr<nvrtcProgram, decltype(destroy)> owner(&program, destroy);

    const std::vector<const char*> options = split_options(option_lines);
    status = run(program, static_cast<int>(options.size()), options.data());
    const auto get = [&](const std::string& name) {
      return fetch(program, library_.find("nvrtcGet" + name + "Size"), library_.find("nvrtcGet" + name));
    };
    const std::string log = clean_log(get("ProgramLog"));
    if (status != NVRTC_SUCCESS) return {fmt::format("{}\n({})", log, error_string(status)), ""};
    const std::string code = get(output);
    keep_ptx(code, [&] { return get("PTX"); });
    return {log, code};
  }

 private:
  Library library_;
  int major_ = 0, minor_ = 0;
};

// Declares the little of nvJitLink.h that it uses. The header ties its functions to the toolkit's version.
class NvJitLink {
 public:
  NvJitLink(std::string cuda_major, const std::vector<std::string>& files)
      : library_(nvjitlink_source, files), cuda_major_(std::move(cuda_major)) {
    int (*const version)(unsigned* major, unsigned* minor) = library_.find("nvJitLinkVersion");
    version(&major_, &minor_);
  }

  Message describe() const { return {library_.path(), std::to_string(major_), std::to_string(minor_)}; }

  Message link(const std::string& output, std::string option_lines, const Message& modules) const {
    constexpr int lto_ir_input = 3;
    int (*const create)(void** link, std::uint32_t count, const char* const* options) = find("Create");
    int (*const destroy)(void** link) = find("Destroy");
    int (*const add)(void* link, int type, const void* data, std::size_t size, const char* name) =
        find("AddData");
    int (*const complete)(void* link) = find("Complete");

    // With its own cache it would start the driver, but 12.4 does not know the option. That version also
    // crashes if the handle of a failed creation is destroyed.
    std::vector<const char*> options = split_options(option_lines);
    options.push_back("-no-cache");
    void* handle = nullptr;
    int status = create(&handle, options.size(), options.data());
    if (status != 0) status = create(&handle, options.size() - 1, options.data());
    if (status != 0) return {refusal(status), ""};
    const std::unique_ptr<void*, decltype(destroy)> owner(&handle, destroy);

    for (const std::string& module : modules) {
      if (status == 0) status = add(handle, lto_ir_input, module.data(), module.size(), "");
    }
    if (status == 0) status = complete(handle);
    const auto get = [&](const std::string& name) {
      return fetch(handle, find("Get" + name + "Size"), find("Get" + name));
    };
    const std::string log = clean_log(get("ErrorLog") + get("InfoLog"));
    if (status != 0) return {fmt::format("{}\n{}", log, refusal(status)), ""};
    return {log, get(output)};
  }

 private:
  Library::Function find(const std::string& name) const {
    return library_.find(fmt::format("__nvJitLink{}_{}_0", name, cuda_major_));
  }
  std::string refusal(int status) const {
    return fmt::format("(nvJitLink {}.{} gave code {})", major_, minor_, status);
  }

  Library library_;
  std::string cuda_major_;
  unsigned major_ = 0, minor_ = 0;
};

Message answer(const Message& request) {
  const auto from = [&](std::size_t first) {
    return Message(request.begin() + std::min(first, request.size()), request.end());
  };
  const std::string& command = request.at(0);
  if (command == "find nvrtc") return Nvrtc(from(1)).describe();
  if (command == "find linker") return NvJitLink(request.at(1), from(2)).describe();
  if (command == "compile") return Nvrtc({request.at(1)}).compile(request.at(2), request.at(3), from(4));
  if (command == "link") {
    const NvJitLink linker(request.at(1), {request.at(2)});
    Message reply = linker.link(request.at(3), request.at(4), from(5));
    keep_ptx(reply[1], [&] { return linker.link("LinkedPtx", request[4] + "\n-ptx", from(5))[1]; });
    return reply;
  }
  fail(ErrorCode::compiler, "kiln-compiler does not know the request {}: it is from another version of Kiln",
       command);
}

}  // namespace
}  // namespace kiln

int main() {
  // The compilers need no GPU, and must neither take memory on one nor write to the driver's cache.
  setenv("CUDA_VISIBLE_DEVICES", "", /*overwrite=*/1);
  setenv("CUDA_CACHE_DISABLE", "1", /*overwrite=*/1);
  // Each compile allocates and frees much the same memory. Keeping it saves the page faults.
  mallopt(M_TOP_PAD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  kiln::serve_host(kiln::answer);
}
