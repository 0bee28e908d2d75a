// The engine of gemm/hopper_gemm.cuh: the persistent product on wgmma and TMA.
#include <numeric>

#include "jit/engines/epilogue.h"
#include "jit/engines/gemm/hopper_mainloop.h"
#include "jit/engines/occupancy.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr Knob knob_domains[] = {
    {"m", 128, 64, 256, 64},
    {"n", 128, 16, 256, 16},
    {"k", 64, 64, 128, 64},
    {"stages", Knob::derived, 2, 16},  // as many as fit
    {"groups", Knob::derived, 1, 2},   // math warpgroups
    {"pingpong", 0, 0, 1},
    {"cluster_m", 1, 1, 4},
    {"cluster_n", 1, 1, 4},
    {"band", 8, 1, 64},
    {"buffers", Knob::derived, 0, 8},  // for each warp's TMA stores; 0 stores from registers
    {"once", 0, 0, 2},  // 1: the m side's operand is read once, and should leave L2 first; 2: the n side's
    {"dependent", 1, 0, 1},
};

// Beyond its accumulators, a thread needs this many registers for one chunk of a simple epilogue.
constexpr int working_registers = 64;

bool tma_can_store(const Group& group, const Frame& frame) {
  return std::all_of(group.stores.begin(), group.stores.end(), [&](const Placement& store) {
    const Operand& output = store.operand;
    return output.align >= 16 && output.element_bytes() >= 2 && output.stride(frame.column.index) == 1;
  });
}

struct Layout {
  Layout(const Group& group, const Knobs& knobs)
      : loop(Product(group), knobs, knobs["pingpong"] != 0, 1), buffers(knobs["buffers"]) {
    int widest = 2;
    for (const Placement& store : group.stores) widest = std::max(widest, store.operand.element_bytes());
    // A chunk is at most one swizzle wide, and narrower where each element takes more registers.
    const std::size_t tensors = group.stores.size() + group.loads.size();
    chunk_columns = std::gcd(loop.tile_n / loop.product.b.twins(), tensors > 3 ? 16
                                                                   : tensors > 2 || group.stores.size() > 1
                                                                       ? 32
                                                                       : 128 / widest);
    buffer_bytes = 16 * chunk_columns * widest;
  }

  int staging_bytes() const { return std::max(4 * loop.groups * buffers * buffer_bytes, 8); }
  int shared_bytes() const {
    return static_cast<int>(
        round_up(loop.stages * loop.stage_bytes() + staging_bytes() + loop.ring_bytes(), 1024));
  }
  // The loader is one warp, unless a whole warpgroup must give up its registers to the others.
  bool shifts_registers() const {
    return loop.groups == 2 && loop.accumulators() + working_registers > registers_per_thread(2 * 128 + 32);
  }
  int threads() const { return 128 * loop.groups + (shifts_registers() ? 128 : 32); }

  HopperMainloop loop;
  int buffers;
  int chunk_columns;
  int buffer_bytes;
};

Objection settle(const Group& group, const GpuProfile& gpu, Knobs& knobs) {
  const bool tma = tma_can_store(group, Product(group).frame);
  knobs.derive("groups", knobs["pingpong"] != 0 || knobs["m"] % 128 == 0 ? 2 : 1);
  knobs.derive("buffers", tma ? 2 : 0);
  Layout layout(group, knobs);
  knobs.derive("stages", (gpu.block_shared_bytes - layout.staging_bytes() - 256) / layout.loop.stage_bytes());
  layout.loop.stages = knobs["stages"];

  if (knobs["pingpong"] != 0 && layout.loop.groups != 2) return "ping-pong takes two warpgroups";
  if (layout.buffers > 0 && !tma)
    return "TMA stores need 16- or 32-bit outputs of one layout, aligned to 16 bytes; use buffers=0";
  if (layout.chunk_columns < 16) return "for twin products, n must be a multiple of 32";
  if (layout.loop.accumulators() > 192) return "a thread holds at most 192 accumulators";
  if (Objection objection = layout.loop.misfit()) return objection;
  return shared_memory_misfit(layout.shared_bytes(), gpu);
}

void emit(const Group& group, const Knobs& knobs, PlanBuilder& plan) {
  const Layout layout(group, knobs);
  const HopperMainloop& loop = layout.loop;
  KernelBuilder kernel("gemm/hopper_gemm.cuh", "HopperGemm");
  kernel.shape.grid[0] =
      min(loop.clusters(), resident_clusters(plan.gpu, loop.cluster_blocks())) * loop.cluster_blocks();
  kernel.shape.threads = layout.threads();
  kernel.shape.shared_bytes = layout.shared_bytes();
  // Room for a second block lets the next kernel's prologue overlap this one's end.
  if (layout.shared_bytes() <= shared_bytes_per_block(plan.gpu, 2) &&
      loop.accumulators() + working_registers <= registers_per_thread(2 * layout.threads())) {
    kernel.resident_blocks = 2;
  }
  loop.declare(kernel, knobs, plan);
  kernel.flag("pingpong", knobs["pingpong"] != 0);
  kernel.flag("shift_registers", layout.shifts_registers());
  kernel.flag("ragged_rows", loop.product.n().as_constant().value_or(1) % 8 != 0);
  kernel.constant("chunk_columns", layout.chunk_columns);
  kernel.constant("buffers", layout.buffers);
  kernel.constant("buffer_bytes", layout.buffer_bytes);
  render_epilogue(kernel, group, loop.product.frame, layout.buffers > 0 ? layout.chunk_columns : 0);
  add_step_with_totals(plan, kernel, group, 4 * loop.groups);
}

}  // namespace

constinit const Engine engines::hopper_gemm{"hopper_gemm",          hopper_product, knob_domains,
                                            inspect_hopper_product, settle,         emit};

}  // namespace kiln
