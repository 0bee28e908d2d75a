// How much of an SM a block may have.
#pragma once

#include <algorithm>

#include "jit/support/math.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

// Each quarter of an SM has 512 registers for each lane, which its warps share in units of 8.
constexpr int registers_per_thread(int resident_threads) {
  return std::min(255, static_cast<int>(512 / ceil_div(resident_threads, 128)) / 8 * 8);
}

// The driver keeps 1 KiB for each resident block.
inline int shared_bytes_per_block(const GpuProfile& gpu, int resident_blocks) {
  return (gpu.block_shared_bytes + 1024) / resident_blocks - 1024;
}

}  // namespace kiln
