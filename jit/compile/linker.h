// nvJitLink, found and opened on first use.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/target/gpu_profile.h"

namespace kiln {

// Both throw Error (compiler) if nvJitLink cannot be found. It is the file that KILN_NVJITLINK names, or else
// the one of NVRTC's major version that lies beside NVRTC or where NVRTC is looked for.

// "nvJitLink 13.0"
std::string linker_version();

struct LinkResult {
  std::string log;
  std::string code;  // empty unless it succeeded
};

enum class LinkTo { cubin, unoptimised_ptx };

// Links modules of LTO-IR, and keeps only the kernel `entry`.
LinkResult link_modules(std::span<const std::string_view> modules, std::string_view entry, Arch arch,
                        LinkTo output);

}  // namespace kiln
