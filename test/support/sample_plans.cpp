// Writes out the sample records.
#include "test/support/sample_plans.h"

#include <random>

namespace kiln {
namespace {

Kernel sample_kernel(int number, std::size_t cubin_bytes) {
  std::mt19937 random(number);
  std::string cubin(cubin_bytes, '\0');
  for (char& byte : cubin) byte = static_cast<char>(random());
  return {hash_fields({"kernel", std::to_string(number)}), "gemm", "// source", "NVRTC 13.0", cubin, 168, 8};
}

}  // namespace

Key numbered_key(int number) { return hash_fields({std::to_string(number)}); }

PlanRecord sample_plan(int number, std::size_t cubin_bytes) {
  const Expr m = Expr::variable(0);
  const Expr pitch = Expr::variable(1);
  const Step gemm{
      .kernel = 0,
      .table = {256,
                {{.kind = SlotKind::tensor_map,
                  .name = "a",
                  .offset = 0,
                  .location = {0, 0},
                  .map = {2, {4096, m}, {pitch * 2}, {64, 128}, 128, 256}},
                 {.kind = SlotKind::address, .name = "partial", .offset = 128, .location = {-1, m * 256}},
                 {.kind = SlotKind::stride, .name = "pitch", .offset = 136, .value = pitch},
                 {.kind = SlotKind::size, .name = "m", .offset = 144, .value = m},
                 {.kind = SlotKind::scalar, .name = "alpha", .offset = 252, .value = 0x3f800000}}},
      .shape = {{min(ceil_div(m, 128) * 2, 132), 1, 1}, 384, 2, 200000, true}};
  const Step sum{.kernel = 1,
                 .table = {8, {{.kind = SlotKind::address, .name = "c", .offset = 0, .location = {2, 0}}}},
                 .shape = {{m, 2, 3}, 128}};
  return {
      .key = numbered_key(number),
      .problem = hash_fields({"problem", std::to_string(number)}),
      .build = "build",
      .name = "graph " + std::to_string(number),
      .graph = R"({"ops": []})",
      .sizes = "m=65..128",
      .gpu = "h100",
      .variant = {"gemm[tile=128x256,stages=4]", 3, 2, {gemm, sum}, m * 1024, {{"the rows", m, 0, 1 << 30}}},
      .kernels = {sample_kernel(-1, 6000), sample_kernel(number, cubin_bytes)}};
}

Timing sample_timing(const PlanRecord& plan, const std::string& sizes, double time_us) {
  return {plan.problem, candidate_key(plan), plan.variant.name, sizes, plan.gpu, time_us};
}

}  // namespace kiln
