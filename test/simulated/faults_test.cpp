// Faults that are planted in the kernels' source, each of which the simulator must catch.
#include <doctest/doctest.h>

#include "api/session/access.h"
#include "jit/launch/machine.h"
#include "kernel_src/embedded.h"
#include "test/simulated/cases.h"
#include "test/support/gemms.h"
#include "test/support/rows.h"
#include "test/support/scratch_cache.h"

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
    {"a missing barrier", "row", "elementwise/row.cuh", "if constexpr (across > 32) sync_row();", "",
     "a race"},
};

// The message of the check or of the simulator; empty if the plan passes.
std::string run_with(const Fault& fault) {
  const Graph graph =
      fault.plan == std::string_view("row") ? rms_norm_graph(3, 4096) : gemm_graph({130, 136, 392});
  std::vector<EmbeddedHeader> headers(embedded_headers().begin(), embedded_headers().end());
  const auto header = std::find_if(headers.begin(), headers.end(),
                                   [&](const auto& each) { return each.path == fault.header; });
  std::string text(header->text);
  header->text = text.replace(text.find(fault.right), fault.right.size(), fault.wrong).c_str();

  // The faulty kernel takes the place of the right one, in a cache of its own.
  PlanRecord record = *SessionAccess::record(Session().plan(graph, {fault.plan}), first_dims(graph));
  record.kernels.at(0) =
      compile(emit_for(graph, fault.plan, present_gpu().description()).sources.at(0), headers).kernel;
  ScratchCache cache;
  REQUIRE_FALSE(cache.open().put_plan(record));
  try {
    return Trial(graph, first_dims(graph))
        .check(Session({.cache_dir = cache.folder}).plan(graph, {fault.plan}))
        .message;
  } catch (const Error& error) {
    return error.what();
  }
}

bool simulates_hopper() {
  return has_gpu() && system_driver().is_simulated && present_gpu().has(Feature::wgmma);
}

}  // namespace

TEST_SUITE("the simulator" * doctest::skip(!simulates_hopper())) {
  TEST_CASE("each planted fault is caught") {
    for (const Fault& fault : faults) {
      const std::string report = run_with(fault);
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

}  // namespace kiln::test
