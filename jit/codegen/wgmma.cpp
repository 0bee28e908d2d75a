// Renders the shapes of the wgmma instruction that a kernel uses.
#include "jit/codegen/wgmma.h"

#include <numeric>

#include "jit/support/format.h"

namespace kiln {

void declare_wgmma(KernelBuilder& kernel, DType element, int n, std::optional<DType> element_b) {
  const std::string_view type_b = dtype_name(element_b.value_or(element));
  const auto in_ptx = [](std::string_view type) { return type == "f32" ? "tf32" : type; };
  std::vector<int> indices(n / 2);
  std::iota(indices.begin(), indices.end(), 0);
  const std::string registers = join(indices, ",", [](int i) { return fmt::format("%{}", i); });
  const std::string sums = join(indices, ", ", [](int i) { return fmt::format("\"+f\"(sum[{}])", i); });
  const bool transposable = dtype_bits(element) == 16;

  // After the accumulators come the flag, b, TransposeB, and then what `a` needs.
  const int next = n / 2;
  const auto render = [&](std::string_view signature, const std::string& a, const std::string& transpose_a,
                          std::string_view a_operands) {
    const std::string transposes = transposable ? fmt::format("{}, %{}", transpose_a, next + 2) : "";
    return fmt::format(R"(  {signature} {{
    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{flag}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{type}.{type_b} {{{registers}}}, {a}, %{b}, p, 1, 1{transposes};}}"
                 : {sums}
                 : "r"(int{{accumulate}}), "l"(b), "n"(int{{TransposeB}}), {a_operands});
  }}
)",
                       fmt::arg("signature", signature), fmt::arg("flag", next), fmt::arg("n", n),
                       fmt::arg("k", 256 / dtype_bits(element)),
                       fmt::arg("type", in_ptx(dtype_name(element))), fmt::arg("type_b", in_ptx(type_b)),
                       fmt::arg("registers", registers), fmt::arg("a", a), fmt::arg("b", next + 1),
                       fmt::arg("transposes", transposes), fmt::arg("sums", sums),
                       fmt::arg("a_operands", a_operands));
  };
  const std::string from_shared = render(
      "template <bool TransposeA, bool TransposeB>\n  static void multiply(Sum& sum, u64 a, u64 b, bool "
      "accumulate)",
      fmt::format("%{}", next + 3), fmt::format(", %{}", next + 4), R"("l"(a), "n"(int{TransposeA}))");
  const std::string from_registers = render(
      "template <bool TransposeB>\n  static void multiply(Sum& sum, const u32* a, u64 b, bool accumulate)",
      fmt::format("{{%{},%{},%{},%{}}}", next + 3, next + 4, next + 5, next + 6), "",
      R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))");
  kernel.preamble(fmt::format("template <>\nstruct Wgmma<{}, {}, {}> {{\n  using Sum = float[{}];\n{}{}}};\n",
                              dtype_name(element), n, type_b, n / 2, from_shared, from_registers));
}

}  // namespace kiln
