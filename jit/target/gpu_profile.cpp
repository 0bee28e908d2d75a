// The GPUs that Kiln knows by name.
#include "jit/target/gpu_profile.h"

#include <llvm/ADT/StringRef.h>

#include <vector>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

constexpr unsigned feature_bits(auto... features) { return (0U | ... | (1U << static_cast<int>(features))); }

struct Architecture {
  std::string_view name;
  unsigned features;
  bool is_measured = false;
};

const Architecture& architecture(Arch arch) {
  using enum Feature;
  constexpr unsigned from_sm90 = feature_bits(fp8_mma, tma, clusters, pdl, vector_atomics);
  // In the order of Arch.
  static constexpr Architecture all[] = {
      {"sm_80", feature_bits()},
      {"sm_86", feature_bits()},
      {"sm_89", feature_bits(fp8_mma, native_fp8_mma)},
      {"sm_90a", from_sm90 | feature_bits(wgmma), /*is_measured=*/true},
      {"sm_100", from_sm90 | feature_bits(tcgen05)},
      {"sm_120", from_sm90 | feature_bits(native_fp8_mma, block_scaled_mma)},
  };
  return all[static_cast<int>(arch)];
}

}  // namespace

std::string_view arch_name(Arch arch) { return architecture(arch).name; }

bool GpuProfile::has(Feature feature) const {
  return (architecture(arch).features & feature_bits(feature)) != 0;
}

bool GpuProfile::is_measured() const { return architecture(arch).is_measured; }

Arch arch_of(int major, int minor) {
  // A cubin runs on later minor versions of its major version, unless its target ends in "a".
  if (major == 8) return minor >= 9 ? Arch::sm89 : minor >= 6 ? Arch::sm86 : Arch::sm80;
  if (major == 9 && minor == 0) return Arch::sm90a;
  if (major == 10) return Arch::sm100;
  if (major == 12) return Arch::sm120;
  fail(ErrorCode::unsupported, "the GPU has compute capability {}.{}; Kiln supports 8.x, 9.0, 10.x and 12.x",
       major, minor);
}

std::string GpuProfile::identity() const {
  return fmt::format("{} sms={} shared={}", arch_name(arch), sm_count, block_shared_bytes);
}

std::span<const GpuProfile> known_gpus() {
  constexpr int kib = 1024;
  constexpr std::int64_t mib = 1 << 20;
  // Never destroyed: other threads may plan while the process exits.
  static const auto& gpus = *new std::vector<GpuProfile>{
      {"h100", Arch::sm90a, 132, 227 * kib, 50 * mib},
      {"h100-pcie", Arch::sm90a, 114, 227 * kib, 50 * mib},
      {"h200", Arch::sm90a, 132, 227 * kib, 50 * mib},
      {"a100", Arch::sm80, 108, 163 * kib, 40 * mib},
      {"l40s", Arch::sm89, 142, 99 * kib, 96 * mib},
      {"rtx4090", Arch::sm89, 128, 99 * kib, 72 * mib},
      {"b200", Arch::sm100, 148, 227 * kib, 126 * mib},
      {"rtx5090", Arch::sm120, 170, 99 * kib, 96 * mib},
      {"rtx-pro-6000", Arch::sm120, 188, 99 * kib, 128 * mib},
  };
  return gpus;
}

const GpuProfile& gpu_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const GpuProfile& gpu : known_gpus()) names.emplace_back(gpu.name);
  return known_gpus()[parse_choice(llvm::StringRef(name).lower(), "a known GPU", names)];
}

GpuProfile identify_gpu(std::string_view driver_name, Arch arch, int sm_count, int block_shared_bytes,
                        std::int64_t l2_bytes) {
  GpuProfile detected{std::string(driver_name), arch, sm_count, block_shared_bytes, l2_bytes};
  const GpuProfile* match = nullptr;
  for (const GpuProfile& gpu : known_gpus()) {
    if (gpu.identity() != detected.identity()) continue;
    if (match == nullptr || llvm::StringRef(driver_name).contains_insensitive(gpu.name)) match = &gpu;
  }
  return match != nullptr ? *match : detected;
}

}  // namespace kiln
