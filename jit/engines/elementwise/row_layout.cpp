// How the row kernel shares rows among threads, blocks and clusters. The constants follow times of norms and
// softmax on an H100, with 8,192 rows.
#include "jit/engines/elementwise/row_layout.h"

#include <algorithm>
#include <bit>

#include "jit/codegen/occupancy.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int usual_elements = 16, heavy_elements = 4;
constexpr int least_threads = 128, most_threads = 512, most_cluster = 8;

int power_of_two(std::int64_t least) { return static_cast<int>(std::bit_ceil<std::uint64_t>(least)); }

// Counts of strips.
struct Strips {
  Strips(const RowWork& work, const RowKnobs& knobs) : in_row(ceil_div(work.columns, knobs.width)) {
    const auto of = [&](int elements) {
      return knobs.strips != derived ? knobs.strips
                                     : std::max((work.is_heavy ? heavy_elements : elements) / knobs.width, 1);
    };
    usual = of(usual_elements);
    most = of(most_row_elements);
  }

  int across(int strips, int cluster) const {
    return static_cast<int>(round_up(ceil_div(in_row, strips * cluster), 32));
  }

  std::int64_t in_row;
  int usual, most;  // for a thread
};

// A warp or a part of one needs no barrier.
void share_in_warp(const RowWork& work, const Strips& strips, RowKnobs& knobs) {
  const int lanes = power_of_two(ceil_div(strips.in_row, strips.usual));
  derive(knobs, knobs.across, std::clamp(lanes, work.least_across, 32));
}

void share_in_blocks(const RowWork& work, const Strips& strips, RowKnobs& knobs) {
  // An SM should have other blocks to run while one waits for its cluster.
  const int needed = strips.across(strips.most, 1);
  const bool halves = work.can_cluster && needed >= most_threads && needed <= most_cluster * most_threads / 2;
  const int threads = knobs.across != derived ? knobs.across : most_threads / (halves ? 2 : 1);
  const int blocks = power_of_two(ceil_div(needed, threads));
  derive(knobs, knobs.cluster, work.can_cluster && blocks <= most_cluster ? blocks : 1);
  const auto each =
      std::clamp<std::int64_t>(ceil_div(strips.in_row, threads * knobs.cluster), strips.usual, strips.most);
  derive(knobs, knobs.across, std::min(strips.across(static_cast<int>(each), knobs.cluster), threads));
}

// An SM takes all its rows through a round in step. A round costs its latencies, and the instructions of the
// busiest of four schedulers. The unit is a warp's work on one element.
void share_persistently(const RowWork& work, const Strips& strips, RowKnobs& knobs) {
  constexpr double latency = 64, cluster_exchange = 6;
  double best = 0;
  int best_across = most_threads, best_cluster = 1;  // where none fits, registers spill
  const bool is_free = knobs.cluster == derived;
  const int last_cluster = !is_free ? knobs.cluster : work.can_cluster ? 2 : 1;
  for (int cluster = is_free ? 1 : last_cluster; cluster <= last_cluster; ++cluster) {
    for (int each = strips.usual; each <= strips.most; ++each) {
      const int across = strips.across(each, cluster);
      const int rows = persistent_threads(work, each, knobs.width) / across;
      const double warp_cost = each * knobs.width + (cluster > 1 ? cluster_exchange : 0);
      const auto busiest = static_cast<double>(ceil_div(rows * across, 128));
      const double rate = rows / (cluster * (latency + busiest * warp_cost));
      if (rate <= best || (cluster > 1 && across < least_threads)) continue;
      best = rate;
      best_across = across;
      best_cluster = cluster;
    }
  }
  derive(knobs, knobs.cluster, knobs.across == derived ? best_cluster : 1);
  derive(knobs, knobs.across, best_across);
}

}  // namespace

int persistent_threads(const RowWork& work, int strips, int width) {
  // A strip also has an address, and an element a temporary. The rest is fitted to the gradients of norms.
  const int strip = 2 + width * (work.inputs + work.column_sums + 1);
  const int rest =
      12 + (work.passes > 1 ? 6 : 0) + (work.has_wide_inputs ? 12 : 0) + (work.is_heavy ? 64 : 0);
  const int registers = strips * strip + rest;
  int threads = 1024;
  while (threads > 0 && registers_per_thread(threads) < registers) threads -= 128;
  return threads;
}

int resident_row_blocks(const RowWork& work, const RowKnobs& knobs) {
  if (work.column_sums > 0)
    return std::max(persistent_threads(work, knobs.strips, knobs.width) / knobs.threads, 1);
  // One block runs while the other waits for its cluster. That leaves registers for one input.
  return knobs.cluster > 1 && knobs.threads <= most_threads && !work.is_heavy && work.inputs == 1 ? 2 : 1;
}

void derive_layout(const RowWork& work, RowKnobs& knobs) {
  const Strips strips(work, knobs);
  const bool is_persistent = work.column_sums > 0;
  if (strips.in_row <= 32 * (is_persistent || knobs.width < 8 ? strips.usual : strips.most)) {
    share_in_warp(work, strips, knobs);
  } else if (is_persistent) {
    share_persistently(work, strips, knobs);
  } else {
    share_in_blocks(work, strips, knobs);
  }
  derive(knobs, knobs.cluster, 1);
  // Column sums need the whole row in registers. Any other row that is too long is streamed.
  const auto needed = static_cast<int>(ceil_div(strips.in_row, knobs.across * knobs.cluster));
  derive(knobs, knobs.strips, needed <= strips.most || is_persistent ? needed : strips.usual);

  // Each persistent block leaves a row of partial sums, which a second launch must read, so there should be
  // few.
  const int wanted = knobs.cluster > 1    ? 0
                     : is_persistent      ? persistent_threads(work, knobs.strips, knobs.width)
                     : knobs.across <= 32 ? least_threads
                                          : 0;
  derive(knobs, knobs.threads, knobs.across * std::max(wanted / knobs.across, 1));
}

}  // namespace kiln
