// What engines and ranking rules may know about a GPU.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace kiln {

enum class Arch { sm80, sm86, sm89, sm90a, sm100, sm120 };

// As NVRTC spells it: "sm_90a".
std::string_view arch_name(Arch arch);

// The architecture whose cubins run on this compute capability. Throws Error (unsupported) if none does.
Arch arch_of(int major, int minor);

struct GpuProfile {
  std::string name;
  Arch arch;
  int sm_count;
  int block_shared_bytes;  // the most that one block may ask for
  std::int64_t l2_bytes;

  // What enters a plan key. The name is left out, so GPUs that differ only in memory share plans.
  std::string identity() const;
};

std::span<const GpuProfile> known_gpus();

// Throws Error (invalid_argument) with the nearest known name.
const GpuProfile& gpu_named(std::string_view name);

// The known profile of a GPU that the driver describes so, or else a profile of its own.
GpuProfile identify_gpu(std::string_view driver_name, Arch arch, int sm_count, int block_shared_bytes,
                        std::int64_t l2_bytes);

}  // namespace kiln
