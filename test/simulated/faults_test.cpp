// Faults that are planted in the kernels' source, each of which the simulator must catch.
#include <doctest/doctest.h>
#include <llvm/Support/Parallel.h>

#include <regex>

#include "jit/launch/machine.h"
#include "test/simulated/planted.h"
#include "test/support/attention_case.h"
#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/rows.h"

namespace kiln::test {
namespace {

struct Fault {
  const char* name;
  const char* plan;
  std::string_view header, right, wrong;
  const char* report;  // a part of what must be said of it
};

constexpr const char* hopper = "hopper_gemm[m=64,n=64,stages=2]";
constexpr const char* mma = "mma_gemm[m=64,n=64,stages=2]";

constexpr Fault faults[] = {
    {"a missing wait for a stage", hopper, "tile/pipeline.cuh", "pipeline.full[stage].wait(phase);", "",
     "a race"},
    {"a missing wait for wgmma", hopper, "gemm/sm90/mainloop.cuh",
     "wgmma_wait<0>();\n      fence_operand(sum);", "", "accumulator"},
    {"a wrong parity", hopper, "tile/pipeline.cuh", "wait(phase ^ 1)", "wait(phase)", "mbarrier"},
    {"a stage never released", hopper, "gemm/sm90/mainloop.cuh",
     "fence_operand(sum);\n      release(unreleased_);", "", "deadlock\n  warp"},
    {"a phase that never flips", hopper, "tile/pipeline.cuh", "phase ^= 1;", "", "launching a kernel"},
    {"a stage released early", hopper, "gemm/sm90/mainloop.cuh", "wgmma_wait<1>();", "wgmma_wait<2>();",
     "a race"},
    {"a wrong swizzle", hopper, "tile/shared_tile.cuh", "matrix_descriptor<SwizzleBytes>",
     "matrix_descriptor<64>", "should be"},
    {"a missing proxy fence", hopper, "gemm/sm90/tma_stores.cuh", "fence_proxy_async();", "",
     "fence.proxy.async"},
    {"an exit under a store", hopper, "gemm/sm90/tma_stores.cuh", "{ tma_store_wait<0>(); }", "{}",
     "exits without waiting"},
    {"a missing wait for cp.async", mma, "gemm/sm80/mma_gemm.cuh", "cp_async_wait<stages - 2>();", "",
     "a race"},
    {"a missing wait for the kernel before", mma, "gemm/sm80/mma_gemm.cuh", "pdl_wait();", "",
     "griddepcontrol.wait"},
    {"a store past an edge", "general_gemm", "tile/view.cuh", "if (row < rows && ", "if (",
     "outside every allocation"},
    {"a missing barrier", "row", "elementwise/row.cuh", "if constexpr (across > 32) exchange_.wait(count);",
     "", "a race"},
};

KernelCase case_for(const char* plan) {
  return {plan == std::string_view("row") ? rms_norm_graph(3, 4096) : gemm_graph({130, 136, 392}), plan};
}

// Deletes each of the header's waits, fences and barriers in turn. One of the cases, which all pass as they
// are, must then fail. It leaves __syncwarp, since a warp's lanes share a clock in the simulator, and
// pdl_wait, since no kernel of these cases writes the offsets that it guards.
void check_every_wait_is_needed(std::string_view header, const std::vector<KernelCase>& cases) {
  check_on_gpu(cases);
  const std::regex statement(
      R"(\b(?!pdl_)[\w.\[\]]*(wait|fence|drain|cluster_sync|__syncthreads)\w*(<\w+>)?\([^;{]*\);)");
  const std::string whole = Mutation::replacing(header, "", "").text;
  std::vector<std::smatch> places(std::sregex_iterator(whole.begin(), whole.end(), statement), {});
  REQUIRE_FALSE(places.empty());
  llvm::parallelForEach(places, [&](const std::smatch& place) {
    const Mutation without{header, std::string(whole).replace(place.position(), place.length(), ";")};
    const bool is_caught = std::any_of(
        cases.begin(), cases.end(), [&](const KernelCase& one) { return !report_on(one, without).empty(); });
    CHECK_MESSAGE(is_caught, header, ":", std::count(whole.begin(), place[0].first, '\n') + 1, ": ",
                  place.str());
  });
}

}  // namespace

TEST_SUITE("the simulator" * doctest::skip(!simulates(Feature::wgmma))) {
  TEST_CASE("each planted fault is caught") {
    check_on_gpu({case_for(hopper), case_for(mma), case_for("general_gemm"), case_for("row")});
    for (const Fault& fault : faults) {
      const std::string report =
          report_on(case_for(fault.plan), Mutation::replacing(fault.header, fault.right, fault.wrong));
      CHECK_MESSAGE(mentions(report, fault.report), std::string(fault.name), ": ", report);
    }
  }

  TEST_CASE("an unknown instruction is named") {
    const char* source =
        "struct P { int x; };\nextern \"C\" __global__ void probe(P) { asm volatile(\"pmevent 1;\"); }";
    const Kernel kernel = compile({"probe", source, Arch::sm90a, sizeof(int)}).kernel;
    CHECK_THROWS_WITH(system_machine().load(kernel, {.table = {.bytes = sizeof(int)}}, 0),
                      doctest::Contains("pmevent"));
  }
}

TEST_SUITE("SM100's kernels" * doctest::skip(!simulates(Feature::tcgen05))) {
  TEST_CASE("the GEMM needs each of its waits and fences") {
    using namespace formats;
    using Form = GroupedMatmulOp::Form;
    check_every_wait_is_needed(
        "gemm/sm100/sm100_gemm.cuh",
        {{scaled_graph({133, 136, 384, mxfp8, mxfp8, Form::masked_rows, 3}),
          "sm100_gemm[n=64,blocks=2,stages=2]"},
         {scaled_graph({300, 136, 384, mxfp8, mxfp8, Form::packed_rows, 5}), "sm100_gemm[n=64,stages=2]"}});
  }

  TEST_CASE("attention needs each of its waits and fences") {
    // The exact maximum, which the amax of P asks for, rescales O in most blocks.
    const AttentionCase causal{.batch = 2,
                               .queries = 300,
                               .keys = 150,
                               .heads = 2,
                               .kv_heads = 2,
                               .qk_size = 64,
                               .v_size = 64,
                               .options = {.causal = Causal::top_left}};
    for (const char* header : {"attention/sm100/sm100_attention.cuh", "attention/sm100/forward_mma.cuh"})
      check_every_wait_is_needed(header, {{causal.graph(), "sm100_attention[n=32,schedule=1]"}});
  }
}

TEST_CASE("SM120's GEMM needs each of its waits" * doctest::skip(!simulates(Feature::block_scaled_mma))) {
  for (const char* header : {"gemm/sm120/sm120_gemm.cuh", "gemm/scale_chunks.cuh"})
    check_every_wait_is_needed(header, {{scaled_graph({133, 72, 512, formats::mxfp8, formats::mxfp8}),
                                         "sm120_gemm[n=64,stages=2]"}});
}

}  // namespace kiln::test
