// A variant with every kind of slot, written out by hand.
#pragma once

#include "jit/compile/compiler.h"
#include "jit/launch/variant.h"

namespace kiln {

// Over the variables m and pitch, and the tensors a, b and c.
inline Variant sample_variant() {
  const Expr m = Expr::variable(0);
  const Expr pitch = Expr::variable(1);
  const std::vector<Slot> slots{
      {SlotKind::tensor_map, "a", 0, {0}, 0, {2, {64, m}, {pitch * 2}, {64, 128}, 128, 256}},
      {SlotKind::tensor_map, "b", 128, {1, 32}, 0, {4, {64, 96}, {256}, {8, 96}, 32, 0}},
      {SlotKind::address, "c", 256, {2}},
      {SlotKind::address, "partial", 264, {Location::workspace, m * 256}},
      {SlotKind::stride, "pitch", 272, {}, pitch},
      {SlotKind::size, "m", 280, {}, m},
      {SlotKind::scalar, "alpha", 288, {}, 0xbf800000}};
  const Step step{.table = {384, slots}, .shape = {{ceil_div(m, 128) * 2, 3, 1}, 384, 2, 200000, true}};
  return {"sample[]", 3, 2, {step}, m * 512, {{"the number of rows", m, 0, 4096}}};
}

inline const Kernel& sample_kernel() {
  static const Kernel kernel = compile({"sample", R"(struct alignas(128) Params { char bytes[384]; };
      extern "C" __global__ void sample(const __grid_constant__ Params) {})",
                                        Arch::sm90a, 384})
                                   .kernel;
  return kernel;
}

}  // namespace kiln
