// A product takes as long as its slowest resource, plus the epilogues that nothing hides.
#include "heuristics/gemm_model.h"

#include <algorithm>
#include <cmath>

#include "jit/engines/occupancy.h"

namespace kiln {
namespace {

// In microseconds, fitted to scripts/bench/sweep's times of bf16 and FP8 linear layers on an H100. A row is
// one row of a tile over a step, which is 128 bytes deep.
constexpr double multiply_per_element = 1.59e-5;  // of a tile, for one step
constexpr double fill_per_row = 1.99e-4;          // shared memory, written by TMA
constexpr double read_per_row = 4.09e-4;          // shared memory, read by wgmma
constexpr double per_stage = 0.015;
constexpr double promotion = 0.047;     // of one step's FP8 sums, which a second warpgroup half hides
constexpr double l2_per_row = 1.79e-5;  // for the whole GPU
constexpr double memory_per_byte = 1 / 3.05e6;
constexpr double load_latency = 0.53;
constexpr double store_per_element = 5.17e-5;
constexpr double instruction_per_element = 1 / (128 * 1650.0);  // not fitted: 128 lanes at 1,650 MHz
constexpr double transpose_per_element = 1.57e-4;
constexpr double add_part_per_element = 6.7e-6;
constexpr double add_parts_latency = 0.33;
constexpr double cluster_start_per_block = 0.002;

// Factors.
constexpr double throttling = 0.36;   // of the SMs' time, as the clock falls when all of them multiply
constexpr double straddling = 2.2;    // on L2, for rows that do not start on its lines
constexpr double thrashing = 1.1;     // on memory, where operands push each other out of L2
constexpr double short_reads = 1.04;  // on memory, for stages that take 128 bytes of each row
constexpr double lockstep = 0.02;     // of a large cluster's time, waiting for its slowest block at each tile

// Resources overlap less well the closer they come to each other's time.
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, 5);
  return std::pow(sum, 0.2);
}

}  // namespace

double epilogue_instructions(const Group& group) {
  double count = 2.0 * (group.loads.size() + group.totals.size()) + 5.0 * group.quantizations.size();
  for (const Node* node : group.epilogue) {
    const auto* op = std::get_if<PointwiseOp>(&node->op);
    using enum PointwiseKind;
    const PointwiseKind kind = op != nullptr ? op->kind : identity;
    count += kind == gelu ? 11 : kind == gelu_tanh || kind == silu || kind == sigmoid ? 5 : 1;
  }
  return count;
}

double estimate_product(const ProductSizes& sizes, const Choice& settled, const GpuProfile& gpu) {
  const Knobs& knobs = settled.knobs;
  const bool is_split = settled.engine == &engines::hopper_split;
  const bool swapped = is_split && knobs["swap"] != 0;
  const int split = is_split ? knobs["split"] : 1;
  const double m = knobs["m"];
  const double n = knobs["n"];
  const int cluster_m = knobs["cluster_m"];
  const int cluster_n = knobs["cluster_n"];
  const int cluster = cluster_m * cluster_n * split;

  const double clusters = static_cast<double>(sizes.matrices) *
                          std::ceil((swapped ? sizes.n : sizes.m) / (m * cluster_m)) *
                          std::ceil((swapped ? sizes.m : sizes.n) / (n * cluster_n));
  const double waves = std::max(std::ceil(clusters / resident_clusters(gpu, cluster)), 1.0);
  const int stage_steps = knobs["k"] / sizes.packing / 64;
  const double stages = std::ceil(sizes.k / (64.0 * stage_steps * split));
  const double steps = stages * stage_steps;
  const bool shares_sm =
      is_split && knobs["stages"] * stage_steps * (m + n) * 128 < shared_bytes_per_block(gpu, 2);

  const double step =
      std::max(m * n * multiply_per_element, (m + n) * fill_per_row + m / 64 * (64 + n) * read_per_row) +
      per_stage / stage_steps + (sizes.packing > 1 ? promotion / knobs["groups"] : 0);
  const double core = steps * step * (waves + throttling * clusters * cluster / gpu.sm_count);
  const double l2 = clusters * cluster * steps * (m / cluster_n + n / cluster_m) * l2_per_row *
                    (sizes.k % 64 != 0 ? straddling : 1);
  const double memory = sizes.bytes * memory_per_byte * (knobs["once"] != 0 ? 1 : thrashing) *
                        (stage_steps == 1 ? short_reads : 1);
  // Two stages are being multiplied, and the others are in flight.
  const double latency = (shares_sm ? std::max(waves / 2, 1.0) : waves) * stages /
                         std::max(knobs["stages"] - 2.0, 0.5) * load_latency;

  const double epilogues =
      is_split ? waves * (m * n * transpose_per_element +
                          (split > 1 ? add_parts_latency + (split - 1) * m * n * add_part_per_element : 0))
               : (knobs["pingpong"] != 0 ? 1 : waves) * m * n *
                     (store_per_element + sizes.instructions * instruction_per_element);
  return slowest({core, l2, memory, latency}) + epilogues + cluster * cluster_start_per_block +
         (cluster > 2 && waves > 1 ? core * lockstep : 0);
}

}  // namespace kiln
