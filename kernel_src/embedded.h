// The device headers of this folder, as the build embeds them in the library.
#pragma once

#include <span>
#include <string_view>

namespace kiln {

struct EmbeddedHeader {
  const char* path;  // as device code includes it: "ptx/wgmma.cuh"
  const char* text;
};

std::span<const EmbeddedHeader> embedded_headers();

// A digest of all the source that decides a plan. A plan from another digest is stale.
std::string_view build_digest();

}  // namespace kiln
