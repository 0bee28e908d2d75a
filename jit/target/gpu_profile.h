// What engines and ranking rules may know about a GPU.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace kiln {

// The last two are targets to compile for, and no GPU's.
enum class Arch { sm80, sm86, sm87, sm89, sm90a, sm100, sm120, sm100f, sm120f };

// The target that has Blackwell's own tensor-core instructions. It needs NVRTC 12.9.
constexpr Arch family_target(Arch arch) {
  return arch == Arch::sm100 ? Arch::sm100f : arch == Arch::sm120 ? Arch::sm120f : arch;
}

// As NVRTC spells it: "sm_90a".
std::string_view arch_name(Arch arch);

// The architecture whose cubins run on this compute capability. Throws Error (unsupported) if none does.
Arch arch_of(int major, int minor);

// Code asks for the feature that it uses. Architectures have no order: sm_120 lacks much that sm_90a has.
enum class Feature {
  fp8_mma,           // mma.sync takes FP8, and cvt converts it
  native_fp8_mma,    // FP8 tensor cores run that mma.sync; elsewhere ptxas emulates it in f16, with f32 sums
  tma,               // tensor maps and bulk copies
  clusters,          // thread block clusters and distributed shared memory
  pdl,               // programmatic dependent launch
  vector_atomics,    // red.global.add.v4.f32
  wgmma,             // Hopper's warpgroup MMA
  tcgen05,           // SM100's tensor cores and tensor memory
  block_scaled_mma,  // SM120's mma.sync with MX and NVFP4 scales
};

struct GpuProfile {
  std::string name;
  Arch arch;
  int sm_count;
  int block_shared_bytes;  // the most that one block may ask for
  std::int64_t l2_bytes;

  bool has(Feature feature) const;
  // Whether Kiln's kernels have been timed on this architecture, so that its ranking rules are fitted to it.
  bool is_measured() const;

  // What enters a plan key. The name is left out, so GPUs that differ only in memory share plans.
  std::string identity() const;
  // The architecture and the number of SMs: "sm_86:72".
  std::string description() const;
};

std::span<const GpuProfile> known_gpus();

// By a known name, or by a description. Throws Error (invalid_argument).
GpuProfile gpu_named(std::string_view name);

// The known profile of a GPU that the driver describes so, or else a profile of its own.
GpuProfile identify_gpu(std::string_view driver_name, Arch arch, int sm_count, int block_shared_bytes,
                        std::int64_t l2_bytes);

}  // namespace kiln
