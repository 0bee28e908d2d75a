// Small cases for every engine. Compiling costs more than simulating, so many share their kernels.
#include "test/simulated/cases.h"

#include "jit/engines/attention/knobs.h"
#include "jit/fusion/partition.h"
#include "jit/launch/machine.h"
#include "test/support/attention_case.h"
#include "test/support/backward_case.h"
#include "test/support/formats.h"
#include "test/support/functions.h"
#include "test/support/gemms.h"
#include "test/support/quantized.h"
#include "test/support/rows.h"

namespace kiln::test {
namespace {

using namespace formats;
using Form = GroupedMatmulOp::Form;

void append(std::vector<KernelCase>& cases, const std::vector<Graph>& graphs,
            const std::vector<std::string>& plans) {
  for (KernelCase& one : on_each(graphs, plans)) cases.push_back(std::move(one));
}

std::vector<Graph> ragged_linears() {
  return {gemm_graph({1, 8, 8}), gemm_graph({77, 136, 72}), gemm_graph({300, 520, 136}),
          gemm_graph({130, 72, 840})};
}

void add_hopper_gemms(std::vector<KernelCase>& cases) {
  append(cases, ragged_linears(),
         {"hopper_gemm", "hopper_gemm[m=64,n=64,pingpong=1]", "hopper_gemm[m=128,n=256,cluster_m=2]",
          "hopper_gemm[n=64,buffers=0,cluster_n=2]", "hopper_split[split=2]", "hopper_split[swap=0,split=3]",
          "hopper_split[m=128,n=96,flex=40,cluster_m=2,cluster_n=2]",
          "hopper_gemm[m=192,n=64,groups=3,cluster_m=2]",
          "hopper_split[split=2]<=77|hopper_gemm[m=256,n=160]<=130|hopper_gemm"});
  append(cases,
         {gemm_graph({203, 133, 71, "crc", DType::f16, DType::f32, 8}),
          gemm_graph({.m = 200, .n = 328, .k = 136, .constant = true, .epilogue = mixed_epilogue(200, 328)}),
          scaled_graph({133, 264, 400, fp8_rows, fp8_blocks}),
          scaled_graph({.m = 133, .n = 264, .k = 144, .a = fp8, .b = fp8, .dual = true}),
          scaled_graph({300, 136, 72, {}, {}, Form::packed_rows, 5, true}),
          scaled_graph({72, 136, 300, transposed({}), transposed({}), Form::packed_k, 3}),
          quantized_graph({{200, 160}, {by_row, by_column}, 72})},
         {"hopper_gemm"});
  // With a K that is a multiple of 512, the rows' scales are loaded in fours.
  append(cases,
         {scaled_graph({20, 264, 1040, fp8_rows, fp8_blocks}),
          scaled_graph({20, 72, 1536, fp8_rows, fp8_blocks})},
         {"hopper_split[split=2]"});
  append(cases, {scaled_graph({300, 264, 1024, fp8_rows, fp8_blocks})},
         {"hopper_gemm[m=256,n=128,cluster_n=2]", "hopper_gemm[m=64,n=32,k=256]"});
  append(cases, {scaled_graph({100, 264, 400, {}, fp8_blocks}), scaled_graph({100, 200, 352, {}, mxfp4})},
         {"hopper_widen[m=48,n=128,cluster_n=2]"});
  append(cases,
         {scaled_graph({100, 200, 352, {}, mxfp4}),
          scaled_graph({100, 136, 352, mxfp8, swizzled(mxfp4), Form::masked_rows, 3})},
         {"hopper_widen"});
}

// Every format, with scales that move 16 bytes, 4 bytes and one at a time, and with each kind of group.
std::vector<Graph> block_scaled_graphs() {
  return {scaled_graph({300, 264, 512, swizzled(mxfp8), swizzled(mxfp8)}),
          scaled_graph({133, 136, 400, outer_major(mxfp8), swizzled(mxfp8)}),
          scaled_graph({133, 264, 640, mxfp4, swizzled(mxfp4)}),
          scaled_graph({133, 136, 352, mxfp4, mxfp4, Form::masked_rows, 3}),
          scaled_graph({300, 136, 320, swizzled(nvfp4), swizzled(nvfp4), Form::packed_rows, 5, true}),
          scaled_graph({.m = 133, .n = 264, .k = 144, .a = fp8, .b = wide_fp8, .dual = true})};
}

void add_sm100_gemms(std::vector<KernelCase>& cases) {
  const std::vector<std::string> alone_and_paired{"sm100_gemm", "sm100_gemm[n=256,blocks=2]"};
  append(cases, ragged_linears(),
         {"sm100_gemm[n=32,stages=2]", "sm100_gemm[n=256]", "sm100_gemm[n=64,blocks=2]"});
  append(cases, block_scaled_graphs(), alone_and_paired);
  append(cases,
         {gemm_graph({203, 133, 71, "crc", DType::f16, DType::f32, 8}),
          gemm_graph({.m = 200, .n = 328, .k = 136, .constant = true, .epilogue = mixed_epilogue(200, 328)}),
          scaled_graph({144, 272, 300, transposed(fp8), transposed(fp8)}),
          scaled_graph({300, 136, 72, {}, {}, Form::packed_rows, 5, true}),
          scaled_graph({72, 136, 300, transposed({}), transposed({}), Form::packed_k, 3})},
         alone_and_paired);
  append(cases, {quantized_graph({{200, 160}, {by_row, by_column}, 72})},
         {"sm100_gemm[drain=32]", "sm100_gemm[n=256,blocks=2,drain=64]"});
}

void add_sm120_gemms(std::vector<KernelCase>& cases) {
  append(cases, block_scaled_graphs(), {"sm120_gemm[drain=32]", "sm120_gemm[n=64,pingpong=1,buffers=0]"});
  append(cases, {scaled_graph({1, 8, 16, fp8, fp8}), scaled_graph({300, 520, 848, fp8, fp8})},
         {"sm120_gemm[m=64,n=96,pingpong=1]"});
}

void add_blackwell_attention(std::vector<KernelCase>& cases, const AttentionCase& one,
                             const GpuProfile& gpu) {
  const Graph graph = one.graph();
  const Problem problem = problem_of(graph);
  const Partition parts = partition(problem);
  const auto serves = [&](const Engine& engine) {
    return parts.groups.size() == 1 && !engine.declines(parts.groups[0], gpu);
  };
  if (serves(engines::sm100_attention))
    cases.push_back({graph, one.v_size > 128 ? "sm100_attention[m=128]" : "sm100_attention[schedule=1]"});
  if (serves(engines::sm120_attention))
    append(cases, {graph}, {"sm120_attention", "sm120_attention[transpose=0]"});
}

Graph merged_attention() {
  Graph graph("merge");
  const auto part = [&](const std::string& name) -> MergedAttention {
    return {graph.input("o" + name, DType::bf16, {2, 9, 3, 72}),
            graph.input("lse" + name, DType::f32, {2, 3, 9})};
  };
  const MergedAttention first = part("0");
  graph.output("o", graph.sdpa_merge(first, part("1")).o, DType::bf16);
  return graph;
}

Graph integers_and_reductions() {
  Graph graph("integers and reductions");
  const Value x = graph.input("x", DType::bf16, {7, 90, 13});
  const Value large = graph.add(graph.mul(graph.iota({90, 13}, 0), graph.constant(1 << 24)),
                                graph.input("n", DType::i32, {13}));
  const Value is_kept = graph.pointwise("and", {graph.input("mask", DType::boolean, {90, 1}),
                                                graph.pointwise("gt", {large, graph.constant(1 << 24)})});
  graph.output("large", graph.pointwise("floor_div", {large, graph.input("divisor", DType::i32, {90, 1})}),
               DType::i32);
  graph.output("mean",
               graph.reduce(graph.select(is_kept, graph.pointwise("sin", {x}), x), Reduction::mean, {0, 1}),
               DType::f32);
  return graph;
}

}  // namespace

GpuProfile present_gpu() { return system_machine().profile(0); }

std::vector<KernelCase> small_gemms(const GpuProfile& gpu) {
  std::vector<KernelCase> cases;
  if (gpu.has(Feature::wgmma)) add_hopper_gemms(cases);
  if (gpu.has(Feature::tcgen05)) add_sm100_gemms(cases);
  if (gpu.has(Feature::block_scaled_mma)) add_sm120_gemms(cases);
  append(cases, ragged_linears(), {"mma_gemm", "general_gemm[tile=64]"});
  // Rows that are not aligned, and TF32.
  const auto tf32 = [](const char* layout) {
    return gemm_graph({.m = 70,
                       .n = 76,
                       .k = 100,
                       .layout = layout,
                       .operands = DType::f32,
                       .result = DType::f32,
                       .precision = Precision::tf32});
  };
  append(cases, {gemm_graph({70, 75, 131}), gemm_graph({71, 75, 130, "crc"}), tf32("rcr"), tf32("crr")},
         {"mma_gemm[m=64,n=64]"});
  if (gpu.has(Feature::wgmma)) {
    append(cases, {gemm_graph({70, 75, 131}), tf32("rcr")}, {"hopper_gemm", "hopper_split[split=2]"});
    append(cases,
           {gemm_graph({1, 75, 131, "rcr", DType::f32}), gemm_graph({70, 1, 33, "rrc", DType::f32}),
            gemm_graph({.m = 70, .n = 75, .k = 131, .layout = "rrc", .epilogue = mixed_epilogue(70, 75)}),
            scaled_graph({70, 72, 400, fp8, fp8_blocks})},
           {"general_gemm[split=4]", "general_gemm[tile=128,n=256]"});
  }
  append(cases,
         {gemm_graph({19, 200, 1480}), gemm_graph({1, 72, 8}), scaled_graph({19, 200, 352, {}, mxfp4})},
         {"mma_stream"});
  append(cases,
         {gemm_graph({203, 133, 71, "crr", DType::f16, DType::f32, 8}),
          scaled_graph({133, 136, 400, fp8_rows, fp8_blocks}),
          scaled_graph({150, 72, 96, {}, nvfp4, Form::packed_rows, 5, true, true})},
         {"mma_gemm[m=64,n=64]"});
  return cases;
}

std::vector<KernelCase> small_attention(const GpuProfile& gpu) {
  const bool is_hopper = gpu.has(Feature::wgmma);
  std::vector<KernelCase> cases{{merged_attention()}};
  const std::vector<AttentionCase> forward = varied_attention_cases();
  for (std::size_t i = 0; i < forward.size(); i += is_hopper ? 1 : 2) {
    if (forward[i].dtype != DType::e4m3 || gpu.has(Feature::fp8_mma)) cases.push_back({forward[i].graph()});
  }
  const auto causal = [](int queries, int keys) {
    return AttentionCase{.result = DType::bf16,
                         .batch = 2,
                         .queries = queries,
                         .keys = keys,
                         .heads = 3,
                         .kv_heads = 3,
                         .qk_size = 64,
                         .v_size = 64,
                         .options = {.causal = Causal::bottom_right},
                         .amax = false}
        .graph();
  };
  append(cases, {causal(70, 70), causal(200, 333), causal(300, 90), causal(129, 257)},
         {is_hopper ? "hopper_attention" : "mma_attention"});
  if (gpu.has(Feature::tcgen05)) {
    // Tiles with no key, with one block of them, and with many.
    append(cases, {causal(70, 70), causal(200, 333), causal(700, 90), causal(129, 257)},
           {"sm100_attention[schedule=1]", "sm100_attention[m=128,n=32,schedule=2]"});
  }
  for (const AttentionCase& one : forward) add_blackwell_attention(cases, one, gpu);
  const std::vector<BackwardCase> backward = varied_backward_cases();
  for (std::size_t i = 0; i < backward.size(); i += is_hopper ? 1 : 3) cases.push_back({backward[i].graph()});
  const Graph several_waves =
      BackwardCase{.batch = 2, .queries = 140, .keys = 270, .heads = 2, .kv_heads = 2}.graph();
  append(cases, {several_waves}, {"mma_backward[add_dq=1]"});
  const Graph five_heads = BackwardCase{.queries = 70, .keys = 140, .heads = 10, .kv_heads = 2}.graph();
  append(cases, {five_heads}, {is_hopper ? "hopper_backward[split=3]" : "mma_backward[split=2]"});
  if (!is_hopper) return cases;
  // The sizes of a kernel's tensors are parameters, so these cost no compile.
  for (const int length : {1, 63, 64, 65, 127, 129}) {
    append(cases, {causal(length + 70, length + 1)}, {"hopper_attention"});
    append(cases,
           {BackwardCase{.batch = 2, .queries = length + 1, .keys = 194 - length, .heads = 2, .kv_heads = 2}
                .graph()},
           {"hopper_backward[add_dq=1]"});
  }
  append(cases, {several_waves}, {"hopper_backward[add_dq=1]"});
  append(cases, {causal(700, 700)}, {"hopper_attention[m=64,n=64,q_stages=1,schedule=2]"});
  append(cases, {forward.front().graph()}, {"mma_attention"});
  return cases;
}

std::vector<KernelCase> extended_attention(const GpuProfile& gpu) {
  // Ampere and Hopper have one engine each. The others have Ampere's kernels, and least shared memory.
  const bool takes_all = gpu.arch == Arch::sm80 || gpu.has(Feature::wgmma);
  std::vector<KernelCase> cases;
  for (const AttentionCase& one : extended_attention_cases()) {
    if (one.dtype == DType::e4m3 ? gpu.has(Feature::fp8_mma)
                                 : takes_all || (gpu.arch == Arch::sm89 && one.v_size > 64))
      cases.push_back({one.graph()});
    add_blackwell_attention(cases, one, gpu);
  }
  for (const BackwardCase& one : extended_backward_cases()) {
    if (takes_all) cases.push_back({one.graph()});
  }
  return cases;
}

std::vector<KernelCase> small_elementwise(const GpuProfile& gpu) {
  std::vector<KernelCase> cases{{integers_and_reductions()},
                                {chain_of({soft_cap()})},
                                {quantized_graph({{70, 200}, {by_row, by_column}})}};
  const std::vector<Graph> rows = varied_row_graphs();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (gpu.has(Feature::wgmma) || i % 3 == 1) cases.push_back({rows[i]});
  }
  // Each block takes several tiles of rows.
  append(cases, {norm_backward_graph(150, 520)}, {"row", "row[threads=128,prefetch=1]"});
  if (gpu.has(Feature::clusters)) cases.push_back({norm_backward_graph(11, 10248)});
  return cases;
}

}  // namespace kiln::test
