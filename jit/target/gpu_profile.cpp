// The GPUs that Kiln knows by name.
#include "jit/target/gpu_profile.h"

#include <llvm/ADT/StringRef.h>

#include <vector>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

constexpr unsigned feature_bits(auto... features) { return (0U | ... | (1U << static_cast<int>(features))); }

constexpr int kib = 1024;
constexpr std::int64_t mib = 1 << 20;

struct Architecture {
  std::string_view name;
  int block_shared_bytes = 0;
  unsigned features = 0;
  bool is_measured = false;
};

const Architecture& architecture(Arch arch) {
  using enum Feature;
  constexpr unsigned from_sm90 = feature_bits(fp8_mma, tma, clusters, pdl, vector_atomics);
  // In the order of Arch.
  static constexpr Architecture all[] = {
      {"sm_80", 163 * kib, feature_bits()},
      {"sm_86", 99 * kib, feature_bits()},
      {"sm_87", 163 * kib, feature_bits()},
      {"sm_89", 99 * kib, feature_bits(fp8_mma, native_fp8_mma)},
      {"sm_90a", 227 * kib, from_sm90 | feature_bits(wgmma), /*is_measured=*/true},
      {"sm_100", 227 * kib, from_sm90 | feature_bits(tcgen05)},
      {"sm_120", 99 * kib, from_sm90 | feature_bits(native_fp8_mma, block_scaled_mma)},
      {"sm_100f"},
      {"sm_120f"},
  };
  return all[static_cast<int>(arch)];
}

// GPUs that go by the name that their driver gives them, in pins and timings too.
struct Alias {
  std::string_view name, driver_name;
  Arch arch;
  int sm_count;
  std::int64_t l2_bytes;
};

constexpr Alias aliases[] = {
    {"h100-nvl", "NVIDIA H100 NVL", Arch::sm90a, 132, 50 * mib},
    {"h800", "NVIDIA H800", Arch::sm90a, 132, 50 * mib},
    {"h20", "NVIDIA H20", Arch::sm90a, 78, 60 * mib},
    {"a30", "NVIDIA A30", Arch::sm80, 56, 24 * mib},
    {"a10", "NVIDIA A10", Arch::sm86, 72, 6 * mib},
    {"a10g", "NVIDIA A10G", Arch::sm86, 80, 6 * mib},
    {"a40", "NVIDIA A40", Arch::sm86, 84, 6 * mib},
    {"rtx-a6000", "NVIDIA RTX A6000", Arch::sm86, 84, 6 * mib},
    {"rtx3090", "NVIDIA GeForce RTX 3090", Arch::sm86, 82, 6 * mib},
    {"l4", "NVIDIA L4", Arch::sm89, 58, 48 * mib},
    {"l40", "NVIDIA L40", Arch::sm89, 142, 96 * mib},
};

GpuProfile known_gpu(std::string name, Arch arch, int sm_count, std::int64_t l2_bytes) {
  return {std::move(name), arch, sm_count, architecture(arch).block_shared_bytes, l2_bytes};
}

GpuProfile profile_of(const Alias& gpu) {
  return identify_gpu(gpu.driver_name, gpu.arch, gpu.sm_count, architecture(gpu.arch).block_shared_bytes,
                      gpu.l2_bytes);
}

// "sm_90:66" or "sm_90a:66"
GpuProfile gpu_described(llvm::StringRef text) {
  constexpr int most_sms = 1024;
  const auto [arch, sms] = text.drop_front(3).split(':');
  int capability = 0, sm_count = 0;
  if (arch.rtrim("af").getAsInteger(10, capability) || sms.getAsInteger(10, sm_count) || sm_count < 1 ||
      sm_count > most_sms) {
    fail(ErrorCode::invalid_argument, "{} is not an architecture and from 1 to {} SMs, as in sm_86:72",
         quote(text), most_sms);
  }
  Alias described{{}, text, arch_of(capability / 10, capability % 10), sm_count, sm_count * mib / 3};
  for (const Alias& gpu : aliases) {
    if (gpu.arch == described.arch && gpu.sm_count == sm_count) return profile_of(gpu);
  }
  return profile_of(described);
}

}  // namespace

std::string_view arch_name(Arch arch) { return architecture(arch).name; }

bool GpuProfile::has(Feature feature) const {
  return (architecture(arch).features & feature_bits(feature)) != 0;
}

bool GpuProfile::is_measured() const { return architecture(arch).is_measured; }

Arch arch_of(int major, int minor) {
  // A cubin runs on later minor versions of its major version, unless its target ends in "a".
  // Jetson Orin runs only its own.
  if (major == 8 && minor == 7) return Arch::sm87;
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

std::string GpuProfile::description() const { return fmt::format("{}:{}", arch_name(arch), sm_count); }

std::span<const GpuProfile> known_gpus() {
  // Never destroyed: other threads may plan while the process exits.
  static const auto& gpus = *new std::vector<GpuProfile>{
      known_gpu("h100", Arch::sm90a, 132, 50 * mib),
      known_gpu("h100-pcie", Arch::sm90a, 114, 50 * mib),
      known_gpu("h200", Arch::sm90a, 132, 50 * mib),
      known_gpu("a100", Arch::sm80, 108, 40 * mib),
      known_gpu("l40s", Arch::sm89, 142, 96 * mib),
      known_gpu("rtx4090", Arch::sm89, 128, 72 * mib),
      known_gpu("b200", Arch::sm100, 148, 126 * mib),
      known_gpu("rtx5090", Arch::sm120, 170, 96 * mib),
      known_gpu("rtx-pro-6000", Arch::sm120, 188, 128 * mib),
  };
  return gpus;
}

GpuProfile gpu_named(std::string_view name) {
  const std::string wanted = llvm::StringRef(name).trim().lower();
  if (wanted.starts_with("sm_")) return gpu_described(wanted);
  std::vector<std::string_view> names;
  for (const GpuProfile& gpu : known_gpus()) {
    if (gpu.name == wanted) return gpu;
    names.emplace_back(gpu.name);
  }
  for (const Alias& gpu : aliases) {
    if (gpu.name == wanted || llvm::StringRef(gpu.driver_name).lower() == wanted) return profile_of(gpu);
    names.push_back(gpu.name);
  }
  // The nearest name would be another GPU's, whose plans this one does not use.
  fail(ErrorCode::invalid_argument,
       "{} is not a known GPU; give its architecture and SMs as `kiln doctor` prints them, such as sm_86:72, "
       "or one of {}",
       quote(name), join(names));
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
