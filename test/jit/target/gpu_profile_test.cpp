// GPU profiles.
#include "jit/target/gpu_profile.h"

#include <doctest/doctest.h>

#include "kiln/error.h"

namespace kiln {
namespace {

TEST_CASE("a detected GPU has the profile of its name") {
  const auto hopper = [](std::string_view name, int sms) {
    return identify_gpu(name, arch_of(9, 0), sms, 232448, 50 << 20);
  };
  CHECK(hopper("NVIDIA H100 80GB HBM3", 132).name == "h100");
  CHECK(hopper("NVIDIA H100 PCIe", 114).name == "h100-pcie");
  CHECK(hopper("NVIDIA H200", 132).name == "h200");
  CHECK(hopper("NVIDIA H200", 132).identity() == gpu_named("H100").identity());
  CHECK(hopper("NVIDIA H20", 78).name == "NVIDIA H20");
  CHECK(hopper("NVIDIA H20", 78).identity() != gpu_named("h100").identity());
}

TEST_CASE("a later architecture may lack a feature of an earlier one") {
  CHECK_FALSE(gpu_named("a100").has(Feature::fp8_mma));
  CHECK(gpu_named("l40s").has(Feature::native_fp8_mma));
  CHECK_FALSE(gpu_named("h100").has(Feature::native_fp8_mma));
  for (const GpuProfile& gpu : known_gpus()) CHECK(gpu.has(Feature::wgmma) == (gpu.arch == Arch::sm90a));
}

TEST_CASE("unknown GPUs are refused") {
  CHECK(arch_name(arch_of(8, 7)) == "sm_87");
  CHECK_THROWS_WITH_AS(arch_of(7, 5), doctest::Contains("compute capability 7.5"), Error);
  CHECK_THROWS_WITH_AS(gpu_named("rtx409"), doctest::Contains("rtx4090, b200"), Error);
  CHECK_THROWS_WITH_AS(gpu_named("h100\a"), doctest::Contains(R"("h100\u0007" is not a known GPU)"), Error);
}

TEST_CASE("a common name or a description gives the profile that the GPU itself would") {
  const GpuProfile a10 = identify_gpu("NVIDIA A10", arch_of(8, 6), 72, 101376, 6 << 20);
  for (const char* name : {"a10", "NVIDIA A10", "sm_86:72"}) {
    CHECK(gpu_named(name).identity() == a10.identity());
    CHECK(gpu_named(name).name == a10.name);
  }
  CHECK(gpu_named("sm_90:132").name == "h100");
  const GpuProfile slice =
      identify_gpu("NVIDIA H100 80GB HBM3 MIG 1g.10gb", arch_of(9, 0), 16, 232448, 6 << 20);
  CHECK(gpu_named(slice.description()).identity() == slice.identity());
  for (const char* wrong : {"a11", "sm_86", "sm_86:0", "sm_:4"})
    CHECK_THROWS_WITH(gpu_named(wrong), doctest::Contains("sm_86:72"));
}

}  // namespace
}  // namespace kiln
