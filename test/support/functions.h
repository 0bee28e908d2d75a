// Device functions in both forms, and graphs that call them.
#pragma once

#include <string>

#include "jit/compile/toolchain.h"
#include "jit/support/fail.h"
#include "kiln/graph.h"

namespace kiln::test {

inline DeviceFunction as_lto_ir(const DeviceFunction& function, Arch arch = Arch::sm80) {
  const ToolResult result = run_nvrtc("user.cu", function.source, arch, CompileTo::lto_ir);
  if (result.code.empty()) fail(ErrorCode::compiler, "{}", result.log);
  return {.name = function.name, .lto_ir = result.code};
}

inline DeviceFunction soft_cap() {
  return {"soft_cap",
          "extern \"C\" __device__ float soft_cap(float x, float cap) {\n"
          "  return cap * x * rsqrtf(cap * cap + x * x);\n}"};
}

// An epilogue for GemmSpec, which calls a function of two operands.
inline auto calling(const DeviceFunction& function) {
  return [function](Graph& graph, Value x) { return graph.call(function, {x, graph.constant(3)}); };
}

// y = last(... first(x, row) ..., row), with no GEMM.
inline Graph chain_of(List<DeviceFunction> functions) {
  Graph graph("chain");
  Value x = graph.input("x", DType::f32, {"m", 64});
  const Value row = graph.input("row", DType::f16, {64});
  for (const DeviceFunction& function : functions) x = graph.call(function, {x, row});
  graph.output("y", x, DType::f32);
  graph.set_dims("m", {333});
  return graph;
}

}  // namespace kiln::test
