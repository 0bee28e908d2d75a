// How much of an SM a block may have.
#pragma once

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/format.h"
#include "jit/support/math.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

// Each quarter of an SM has 512 registers for each lane, which its warps share in units of 8.
constexpr int registers_per_thread(int resident_threads) {
  return std::min(255, static_cast<int>(512 / ceil_div(resident_threads, 128)) / 8 * 8);
}

// How many clusters surely run at once, with one block on each SM. A cluster lies within one of up to eight
// groups of SMs, whose even sizes differ from card to card, so larger clusters strand a few SMs in each.
inline int resident_clusters(const GpuProfile& gpu, int blocks) {
  const int stranded = blocks <= 2 ? 0 : blocks <= 4 ? 12 : blocks == 8 ? 20 : 30;
  return std::max((gpu.sm_count - stranded) / blocks, 1);
}

// The driver keeps 1 KiB for each resident block.
inline int shared_bytes_per_block(const GpuProfile& gpu, int resident_blocks) {
  return (gpu.block_shared_bytes + 1024) / resident_blocks - 1024;
}

// Half an SM's worth where that is four or more, so that the next kernel can start beside this one; and else
// a whole SM's. Barriers take up to 1 KiB.
inline int stages_that_fit(const GpuProfile& gpu, int stage_bytes, bool has_registers_for_two) {
  const auto within = [&](int blocks) { return (shared_bytes_per_block(gpu, blocks) - 1024) / stage_bytes; };
  return within(within(2) >= 4 && has_registers_for_two ? 2 : 1);
}

inline Unsupported shared_memory_misfit(int bytes, const GpuProfile& gpu) {
  if (bytes <= gpu.block_shared_bytes) return std::nullopt;
  return fmt::format("it needs {} bytes of shared memory, and a block has {}", bytes, gpu.block_shared_bytes);
}

}  // namespace kiln
