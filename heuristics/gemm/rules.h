// The rules that rank GEMM engines. rank.cpp puts them in order, and each architecture has a file of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "heuristics/rule.h"
#include "jit/engines/gemm/gemm.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/support/math.h"

namespace kiln {

inline constexpr std::size_t offered_per_engine = 3;

// The sizes of one matrix or group.
struct GemmShape {
  GemmShape(const RankingContext& context, const Gemm& gemm)
      : matrices(std::max<std::int64_t>(context.typical(gemm.frame.matrices()), 1)),
        m(context.typical(gemm.m())),
        n(context.typical(gemm.n() * gemm.b.duals())),
        k(context.typical(gemm.k())),
        sm_count(context.gpu.sm_count) {
    if (!gemm.has_form(GroupedMatmulOp::Form::packed_rows)) return;
    // Groups are uneven, and a tile should hold most of them whole.
    matrices = std::clamp<std::int64_t>(m, 1, matrices);
    m = std::min(m, ceil_div(3 * m, 2 * matrices));
  }

  GemmShape transposed() const {
    GemmShape other = *this;
    std::swap(other.m, other.n);
    return other;
  }

  double tiles(int rows, int columns) const {
    return static_cast<double>(matrices) * ceil_div(m, rows) * ceil_div(n, columns);
  }
  // Of the SM that has most.
  double tiles_each(int rows, int columns) const { return std::ceil(tiles(rows, columns) / sm_count); }

  std::int64_t matrices, m, n, k;
  int sm_count;
};

// The list keeps the choice unresolved: batch invariance may yet change the knobs that the others follow
// from.
inline void shortlist(const RankingContext& context, Shortlist& list, double cost, const Choice& choice) {
  if (Choice resolved = choice; context.fits(resolved)) list.emplace(cost, choice);
}

// sm80.cpp
void offer_mma_stream(RankingContext& context, const GemmShape& sizes, bool swap);
void offer_mma_gemm(RankingContext& context, const GemmShape& sizes);

// sm90.cpp
void offer_hopper_dense(RankingContext& context, const Gemm& gemm);
void offer_hopper_grouped(RankingContext& context, const Gemm& gemm);
void offer_hopper_widen(RankingContext& context, const Gemm& gemm, GemmShape sizes);

// blackwell.cpp
void offer_blackwell_gemms(RankingContext& context, const Gemm& gemm);

// How many accumulators a thread can hold beside this epilogue without spilling.
int most_accumulators(const FusionGroup& fusion);

}  // namespace kiln
