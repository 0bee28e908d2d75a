// Compiling with the real NVRTC, which needs no GPU.
#include "jit/compile/compiler.h"

#include <doctest/doctest.h>

#include <array>
#include <random>

#include "jit/compile/cubin.h"
#include "jit/support/format.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

KernelSource kernel_with(std::string_view body, std::string_view preamble = "", Arch arch = Arch::sm90a) {
  return {"probe",
          fmt::format("{}\nstruct Params {{ float* out; int count; }};\n"
                      "extern \"C\" __global__ void probe(const __grid_constant__ Params params) {{ {} }}",
                      preamble, body),
          arch, 16};
}

TEST_CASE("every architecture compiles, and its cubin gives the size of an over-aligned struct") {
  for (const Arch arch :
       {Arch::sm80, Arch::sm86, Arch::sm87, Arch::sm89, Arch::sm90a, Arch::sm100, Arch::sm120}) {
    const KernelSource source{"probe", R"(#include "ptx/types.cuh"
      struct Params { kiln::TensorMap map; int* out; };
      extern "C" __global__ void probe(const __grid_constant__ Params params) { *params.out = 1; })",
                              arch, 256};
    const auto [kernel, warnings] = compile(source);
    CHECK(parameter_sizes(kernel.cubin, "probe") == std::vector{256});
    CHECK(kernel.key == kernel_key(source));
    CHECK(kernel.compiler == compiler_version());
    CHECK(kernel.registers > 0);
    CHECK(kernel.spill_bytes == 0);
    CHECK(warnings.empty());
  }
}

TEST_CASE("a header that is reached twice is read once") {
  const std::array<EmbeddedHeader, 3> headers{{
      {"ptx/base.cuh", "#pragma once\nstruct Base {};"},
      {"ptx/left.cuh", "#pragma once\n#include \"ptx/base.cuh\"\nconstexpr int left() { return 1; }"},
      {"tile/right.cuh", "#pragma once\n#include \"ptx/base.cuh\"\n#include \"ptx/left.cuh\""},
  }};
  const auto source =
      kernel_with("*params.out = left();", "#include \"tile/right.cuh\"\n#include \"ptx/left.cuh\"");
  CHECK(compile(source, headers).warnings.empty());
}

TEST_CASE("a kernel's key covers the headers that it uses, and no others") {
  std::array<EmbeddedHeader, 3> headers{{{"a.cuh", "#include \"b.cuh\""}, {"b.cuh", "1"}, {"c.cuh", "1"}}};
  const KernelSource source = kernel_with("", "#include \"a.cuh\"");
  const Key key = kernel_key(source, headers);
  CHECK(kernel_key(kernel_with(";", "#include \"a.cuh\""), headers) != key);
  CHECK(kernel_key(kernel_with("", "#include \"a.cuh\"", Arch::sm80), headers) != key);
  headers[2].text = "2";
  CHECK(kernel_key(source, headers) == key);
  headers[1].text = "2";
  CHECK(kernel_key(source, headers) != key);
}

TEST_CASE("spills and warnings are reported") {
  KernelSource source = kernel_with(R"(
      int unused;
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      *params.out = 1;)");
  const std::string warnings = join(compile(source).warnings);
  CHECK(warnings.find("\"unused\"") != std::string::npos);
  CHECK(warnings.find("setmaxnreg") != std::string::npos);

  source.text = R"(struct Params { volatile float* out; int count; };
      extern "C" __global__ __launch_bounds__(1024, 2) void probe(Params params) {
        float held[64];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = params.out[i];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) params.out[i] = held[63 - i];
      })";
  const Kernel kernel = compile(source).kernel;
  CHECK(kernel.registers == 32);
  CHECK(kernel.spill_bytes > 0);

  const KernelSource indexed = kernel_with(R"(
      float held[64];
      for (int i = 0; i < params.count; ++i) held[i] = params.out[i];
      *params.out = held[params.count / 2];)");
  CHECK(compile(indexed).kernel.spill_bytes == 256);
}

TEST_CASE("source that does not compile, or does not match its description, is refused") {
  check_rejects(ErrorCode::compiler, "\"missing\" is undefined", [] { compile(kernel_with("missing();")); });
  KernelSource source = kernel_with("*params.out = 1;");
  source.param_bytes = 24;
  check_rejects(ErrorCode::compiler, "of 16 bytes, but its table describes one struct of 24",
                [&] { compile(source); });
  source.entry = "other";
  check_rejects(ErrorCode::compiler, "no extern \"C\" kernel named other", [&] { compile(source); });
}

TEST_CASE("the cubin reader stays inside damaged cubins") {
  const std::string cubin = compile(kernel_with("*params.out = 1;")).kernel.cubin;
  CHECK_FALSE(parameter_sizes(cubin, "prob"));
  for (std::size_t size = 0; size < cubin.size(); size += 7) {
    const auto sizes = parameter_sizes(cubin.substr(0, size), "probe");
    REQUIRE((!sizes || *sizes == std::vector{16}));
  }
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string damaged = cubin;
    for (int flip = 0; flip < 20; ++flip) damaged[random() % damaged.size()] = static_cast<char>(random());
    REQUIRE_NOTHROW(parameter_sizes(damaged, "probe"));
  }
}

}  // namespace
}  // namespace kiln
