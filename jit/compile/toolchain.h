// NVRTC and nvJitLink, which run in a pool of helper processes. In the host they would replace its signal
// handlers, could crash it as it exits, and could not be stopped.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jit/target/gpu_profile.h"
#include "kernel_src/embedded.h"

namespace kiln {

// All of these are safe to call from several threads, and after a fork. They throw Error (compiler) if the
// library is not found, and HelperFailure if the helper does not start, crashes twice, or takes longer than
// KILN_COMPILE_TIMEOUT.

struct Tool {
  std::string path;
  std::pair<int, int> version;
  std::string name;  // "NVRTC 13.0"
};

// The files that may hold NVRTC, best first, for a driver of this CUDA version (13000), or 0 for none.
std::vector<std::string> nvrtc_files(int driver_version);
// The first of these files that exists.
Tool find_nvrtc(const std::vector<std::string>& files);

// Each is looked for once in a process, but a failure is tried again at the next call. nvJitLink is the file
// that KILN_NVJITLINK names, or else the one of NVRTC's major version, beside NVRTC if possible.
const Tool& system_nvrtc();
const Tool& system_linker();

struct ToolResult {
  std::string log;
  std::string code;  // empty unless it succeeded
};

enum class CompileTo { cubin, lto_ir };
std::vector<std::string> compiler_options(Arch arch, CompileTo output);

// `file` is what the log calls the text.
ToolResult run_nvrtc(const std::string& file, const std::string& text, Arch arch, CompileTo output,
                     const std::vector<EmbeddedHeader>& headers = {});

enum class LinkTo { cubin, unoptimised_ptx };

// Links modules of LTO-IR, and keeps only the kernel `entry`.
ToolResult link_modules(std::span<const std::string_view> modules, std::string_view entry, Arch arch,
                        LinkTo output);

}  // namespace kiln
