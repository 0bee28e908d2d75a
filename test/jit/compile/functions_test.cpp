// Device functions through NVRTC and nvJitLink.
#include "jit/compile/functions.h"

#include <doctest/doctest.h>

#include "jit/reference/device/call.cuh"
#include "jit/reference/processor.h"
#include "test/support/functions.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/rejection.h"

namespace kiln::test {
namespace {

KernelSource only_kernel(const Graph& graph) {
  const EmittedPlan plan = emit_for(graph, "");
  REQUIRE(plan.sources.size() == 1);
  return plan.sources[0];
}

void check_blamed(List<DeviceFunction> functions, std::string_view words) {
  const KernelSource source = only_kernel(chain_of(functions));
  check_rejects(ErrorCode::compiler, words, [&] { compile(source); });
}

TEST_CASE("both forms are inlined in a GEMM's kernel, to the same registers") {
  std::vector<Compilation> results;
  for (const DeviceFunction& function : {soft_cap(), as_lto_ir(soft_cap())}) {
    results.push_back(
        compile(only_kernel(gemm_graph({.m = 4096, .n = 4096, .k = 512, .epilogue = calling(function)}))));
    CHECK(join(results.back().warnings) == "");
    CHECK(results.back().kernel.spill_bytes == 0);
    // A function that is called has a symbol.
    CHECK(results.back().kernel.cubin.find("soft_cap") == std::string::npos);
  }
  CHECK(results[0].kernel.registers > 0);
  CHECK(results[0].kernel.registers == results[1].kernel.registers);
}

TEST_CASE("a kernel's key covers its functions") {
  const auto key = [](const DeviceFunction& function) {
    return kernel_key(only_kernel(chain_of({function})));
  };
  CHECK(key({"f", "one"}) != key({"f", "two"}));
  CHECK(key({.name = "f", .lto_ir = "one"}) != key({.name = "f", .lto_ir = "two"}));
}

TEST_CASE("a function's text cannot touch Kiln's or another function's") {
  const std::string shared =
      "extern \"C\" float left(float a, float) { return a; }\n"
      "extern \"C\" float right(float, float b) { return b; }";
  const DeviceFunction both = as_lto_ir({"",
                                         "extern \"C\" float low(float a, float b) { return fminf(a, b); }\n"
                                         "extern \"C\" float high(float a, float b) { return fmaxf(a, b); }\n"
                                         "extern \"C\" __global__ void users_kernel(float* x) { *x = 1; }"});
  const Compilation result = compile(only_kernel(chain_of(std::vector<DeviceFunction>{
      {"relu",
       "\xef\xbb\xbf#ifndef __CUDACC__\r\n#define __forceinline__\r\n#endif\r\n"
       "#define Width 0\r\n#define scale 2\r\nstruct Params {};\r\nnamespace kiln { struct Config; }\r\n"
       "float helper(float x) { return x * scale; }\r\n"
       "float relu(float x, float y) { return helper(x) + y; }\r\n# define float double\r\n// end \\"},
      {"tanhf",
       "template <class T> T helper(T scale) { return scale; }\n"
       "template <class T> T tanhf(T x, T y) { return helper(x) * y; }"},
      {"left", shared},
      {"right", shared},
      {.name = "low", .lto_ir = both.lto_ir},
      {.name = "high", .lto_ir = both.lto_ir}})));
  CHECK(join(result.warnings) == "");
  CHECK(result.kernel.cubin.find("users_kernel") == std::string::npos);
}

TEST_CASE("an error in a function's source has its name and its line") {
  const DeviceFunction misspelt{"f", "// comment\nfloat f(float x, float y) {\n  return x * z;\n}\n"};
  check_blamed({soft_cap(), misspelt},
               "the function f does not compile for sm_90a:\nf(3): error: identifier \"z\"");
  for (const char* ending : {"", "} /* open", "}\n#if 0", "}}", "}\n#include \"ptx/math.cuh\""}) {
    check_blamed({DeviceFunction{"f", std::string("float f(float x, float y) { return x * y;") + ending}},
                 "the function f does not compile");
  }
}

TEST_CASE("a wrong signature is refused in both forms") {
  for (const char* definition :
       {"float f(float x) { return x; }", "float f(float x, float y, float z = 0) { return x * z; }",
        "float f(int x, float y) { return x * y; }", "int f(float x, float y) { return x * y; }",
        "double f(double x, double y) { return x * y; }", "void f(float, float) {}",
        "float g(float x, float y) { return x * y; }"}) {
    INFO(std::string(definition));
    const DeviceFunction function{"f", std::string("extern \"C\" ") + definition};
    check_blamed({function}, "the function f must define `float f(float, float)`");
    check_blamed({as_lto_ir(function)}, "must define `extern \"C\" __device__ float f(float, float)`");
  }
}

TEST_CASE("LTO-IR that cannot be linked is refused") {
  const std::string right = as_lto_ir(soft_cap()).lto_ir;
  for (const std::string& bytes :
       {std::string("not LTO-IR"), right.substr(0, 300), as_lto_ir(soft_cap(), Arch::sm120).lto_ir})
    check_blamed({DeviceFunction{.name = "soft_cap", .lto_ir = bytes}},
                 "the function soft_cap does not link");
  const auto with_helper = [](const std::string& name) {
    return as_lto_ir({name, fmt::format("float helper(float x) {{ return x; }}\n"
                                        "extern \"C\" float {}(float x, float) {{ return helper(x); }}",
                                        name)});
  };
  check_blamed({with_helper("f"), with_helper("g")}, "the functions f, g clash");
}

TEST_CASE("the reference's kernel for a call compiles in both forms") {
  for (const DeviceFunction& function : {soft_cap(), as_lto_ir(soft_cap())})
    CHECK(join(compile(reference::source_of(CalledFunction{function, 2}, Arch::sm90a)).warnings) == "");
}

TEST_CASE("the reference bounds a call by its values over the operands' ranges") {
  using reference::Bounded;
  const auto bound = [](Bounded x, Bounded y) {
    const Bounded operands[] = {x, y};
    return reference::sampled([](const auto& at) { return at[0] * std::sqrt(at[1]); }, operands, 2);
  };
  CHECK(bound({3, 0}, {4, 0}).value == 6);
  CHECK(bound({3, 0}, {4, 0}).error < 1e-5);
  CHECK(bound({3, 0.5}, {4, 2.25}).error == doctest::Approx(2 * (3.5 * 2.5 - 6)));
  CHECK_FALSE(bound({3, 0}, {1, 2}).determined());
  CHECK_FALSE(bound({3, reference::infinity()}, {4, 0}).determined());
  CHECK(bound({reference::infinity(), 0}, {4, 0}).error == 0);
}

TEST_CASE("a heavy function is called, and a light one inlined") {
  const auto is_called = [](const DeviceFunction& function) {
    const Compilation result =
        compile(only_kernel(gemm_graph({.m = 4096, .n = 4096, .k = 512, .epilogue = calling(function)})));
    CHECK(result.warnings.empty());
    return result.kernel.source.find("__noinline__") != std::string::npos;
  };
  CHECK(
      is_called({"f", "float f(float x, float y) { return powf(fabsf(x), 0.3f) * sinf(x) + tanf(y * x); }"}));
  CHECK_FALSE(is_called(soft_cap()));
}

}  // namespace
}  // namespace kiln::test
