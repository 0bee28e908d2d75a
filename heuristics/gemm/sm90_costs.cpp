// A GEMM takes as long as its slowest resource, plus the epilogues that nothing hides.
#include "heuristics/gemm/sm90_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "jit/codegen/occupancy.h"

namespace kiln {
namespace {

// In microseconds, fitted to sustained times of bf16 and FP8 linear layers on an H100. A row is
// one row of a tile over a step, which is 128 bytes deep.
constexpr double multiply_per_element = 2.04e-5;  // of a tile, for one step
constexpr double fill_per_row = 3.27e-4;          // shared memory, written by TMA
constexpr double read_per_row = 6.11e-4;          // shared memory, read by wgmma
constexpr double lone_stage = 0.025;              // for each stage, with no second warpgroup to hide it
constexpr double scales_per_row = 2.15e-3;        // of the m side: block scales come one at a time
// Of one step's FP8 sums, and for each run of columns with its own scale. A second accumulator hides half.
constexpr double promotion = 0.01, promotion_per_run = 0.0265;
constexpr double stream_per_row = 1.43e-3;  // from memory to one SM
constexpr double l2_per_row = 1.9e-5;       // for the whole GPU
constexpr double memory_per_byte = 1 / 3.05e6;
constexpr double load_latency = 0.642;
constexpr double store_per_element = 6.57e-5;
constexpr double between_tiles = 0.49;                          // unless ping-pong hides it
constexpr double instruction_per_element = 1 / (128 * 1650.0);  // not fitted: 128 lanes at 1,650 MHz
constexpr double transpose_per_element = 2.11e-4, transpose_per_later_element = 9.15e-5;
constexpr double add_part_per_element = 1.62e-5;
constexpr double add_parts_latency = 0.3;
constexpr double between_blocks = 1.02;  // for an SM to start the next, if it holds only one
// At the power limit, time follows energy. These are for the whole GPU, and for one step.
constexpr double energy_per_element = 7.6e-8, energy_per_row_read = 1.1e-6, energy_per_row_loaded = 7.4e-7;

// Factors.
constexpr double straddling = 1.75;   // on L2, for rows that do not start on its lines
constexpr double thrashing = 1.06;    // on memory, where operands push each other out of L2
constexpr double short_reads = 1.16;  // on memory, for stages that take 128 bytes of each row
constexpr double long_reads = 0.95;   // and for those that take 512
constexpr double lockstep = 0.061;    // of a large cluster's time, waiting for its slowest block at each tile

// Resources overlap less well the closer they come to each other's time.
double slowest(std::initializer_list<double> times) {
  constexpr double power = 4.1;
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

// Those of all a block's tiles, as far as nothing hides them.
double epilogues(const GemmSizes& /*sizes*/, const HopperSplitKnobs& knobs, double elements, double waves) {
  const int others = knobs.split_k - 1;
  const double first = std::min(elements, 8192.0);
  return waves * (first * transpose_per_element + (elements - first) * transpose_per_later_element +
                  (others > 0 ? add_parts_latency + others * elements * add_part_per_element : 0));
}

double epilogues(const GemmSizes& sizes, const HopperGemmKnobs& knobs, double elements, double waves) {
  const double arithmetic = elements * sizes.instructions * instruction_per_element;
  const double deferred = knobs.deferred_stores * knobs.subtile_n * 64 * knobs.consumers;
  const double earlier = between_tiles + arithmetic + (elements - deferred) * store_per_element;
  return arithmetic + elements * store_per_element + (knobs.pingpong != 0 ? 0 : (waves - 1) * earlier);
}

template <class EngineKnobs>
double gemm_time(const GemmSizes& sizes, const EngineKnobs& knobs, bool swap_ab, int split_k,
                 const GpuProfile& gpu) {
  constexpr bool is_split = std::is_same_v<EngineKnobs, HopperSplitKnobs>;
  const double m = knobs.tile_m;
  const double rows = swap_ab ? sizes.n : sizes.m, columns = swap_ab ? sizes.m : sizes.n;
  const int cluster_m = knobs.cluster_m;
  const int cluster_n = knobs.cluster_n;
  const int cluster = cluster_m * cluster_n * split_k;

  const double across = std::max(std::ceil(columns / (knobs.tile_n * cluster_n)), 1.0);
  const double clusters = static_cast<double>(sizes.matrices) * std::ceil(rows / (m * cluster_m)) * across;
  double n = knobs.tile_n;
  if constexpr (is_split) n = std::max(std::ceil(columns / (across * cluster_n * 8)) * 8, n - knobs.flex);
  const double waves = std::max(std::ceil(clusters / resident_clusters(gpu, cluster)), 1.0);
  const int stage_steps = knobs.tile_k / sizes.packing / 64;
  const double stages = std::ceil(sizes.k / (64.0 * stage_steps * split_k));
  const double steps = stages * stage_steps;
  const bool shares_sm =
      is_split && knobs.stages * stage_steps * (m + knobs.tile_n) * 128 < shared_bytes_per_block(gpu, 2);

  const int runs = sizes.has_block_scales ? knobs.tile_n / std::gcd(knobs.tile_n, 128) : 0;
  const double step =
      std::max({m * n * multiply_per_element, (m + n) * fill_per_row + m / 64 * (64 + n) * read_per_row,
                sizes.has_block_scales ? m * scales_per_row : 0}) +
      (sizes.packing > 1 ? (promotion + runs * promotion_per_run) / (stage_steps > 1 ? 2 : knobs.consumers)
                         : 0);
  const double core = waves * (steps * step + (knobs.consumers == 1 ? stages * lone_stage : 0));
  const double loaded_rows = clusters * cluster * steps * (m / cluster_n + n / cluster_m);
  const double l2 = loaded_rows * l2_per_row * (sizes.k % 64 != 0 ? straddling : 1);
  // The persistent kernel's consumers pass over what lies outside the result.
  double multiplied = clusters * cluster * m * n;
  if constexpr (!is_split) {
    const double own_rows = knobs.pingpong != 0 ? m : m / knobs.consumers;
    multiplied = sizes.matrices * std::ceil(rows / own_rows) * own_rows * std::ceil(columns / n) * n;
  }
  const double energy =
      steps * multiplied * (energy_per_element + energy_per_row_read * (64 + n) / (64 * n)) +
      loaded_rows * energy_per_row_loaded;
  const double memory = sizes.bytes * memory_per_byte * (knobs.evict_first != 0 ? 1 : thrashing) *
                        (stage_steps == 1   ? short_reads
                         : stage_steps >= 4 ? long_reads
                                            : 1);
  const double rounds = shares_sm ? std::max(waves / 2, 1.0) : waves;
  // Flexible tiles are for many rows, so most of their loads hit L2.
  double stream = 0;
  if constexpr (is_split) stream = knobs.flex > 0 ? 0 : rounds * steps * (m + n) * stream_per_row;
  // Two stages are being multiplied, and the others are in flight.
  const double latency = rounds * stages / std::max(knobs.stages - 2.0, 0.5) * load_latency;

  return slowest({core, l2, memory, stream, latency, energy}) + epilogues(sizes, knobs, m * n, waves) +
         (is_split && !shares_sm ? (waves - 1) * between_blocks : 0) +
         (cluster > 2 && waves > 1 ? core * lockstep : 0);
}

}  // namespace

double epilogue_instructions(const FusionGroup& fusion) {
  double count = 2.0 * (fusion.loads.size() + fusion.reductions.size()) + 5.0 * fusion.quantizations.size();
  for (const Node* node : fusion.epilogue) {
    const auto* op = std::get_if<PointwiseOp>(&node->op);
    using enum PointwiseKind;
    const PointwiseKind kind = op != nullptr ? op->kind : identity;
    count += kind == gelu ? 11 : kind == gelu_tanh || kind == silu || kind == sigmoid ? 5 : 1;
  }
  return count;
}

double estimate_gemm(const GemmSizes& sizes, const HopperGemmKnobs& resolved, const GpuProfile& gpu) {
  return gemm_time(sizes, resolved, false, 1, gpu);
}

double estimate_gemm(const GemmSizes& sizes, const HopperSplitKnobs& resolved, const GpuProfile& gpu) {
  return gemm_time(sizes, resolved, resolved.swap_ab != 0, resolved.split_k, gpu);
}

}  // namespace kiln
