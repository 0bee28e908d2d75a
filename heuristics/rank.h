// Orders the plans that could serve a problem, by rule alone.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "heuristics/buckets.h"
#include "jit/engines/emit.h"
#include "jit/graph/problem.h"
#include "jit/target/gpu_profile.h"
#include "kiln/mode.h"

namespace kiln {

// Stands for an engine, in the refusal that says why a vendor leads.
inline constexpr std::string_view own_kernels = "own";

struct Refusal {
  std::string engine;
  std::string reason;
};

struct Ranking {
  std::vector<PlanSpec> plans;  // best first, with resolved knobs; empty if nothing serves the problem
  std::vector<Refusal> refusals;
  std::vector<PlanSpec> unproven;  // with an engine that only the tuner may pick

  // As in "engine: reason; engine: reason".
  std::string joined_refusals() const;
};

// A pure function. Every plan in the result is correct over the whole of `sizes`, up to its limits on tile
// counts and the like.
Ranking rank_plans(const Partition& parts, const GpuProfile& gpu, std::span<const SizeRange> sizes,
                   Mode mode);

// The nth is `plan` with the nth rival of each fusion group that has so many.
std::vector<PlanSpec> with_rivals(const PlanSpec& plan, const std::vector<std::vector<Choice>>& rivals);

// Throws Error (unsupported) if the plan would break the problem's cap on SMs at any of these sizes.
void check_cap(const Partition& parts, const GpuProfile& gpu, std::span<const SizeRange> sizes,
               const PlanSpec& plan);

// For a resolved plan that was not ranked. Throws Error (unsupported) if the problem is batch invariant, and
// the plan might give a row other bits than the ranked ones do.
void check_invariance(const Partition& parts, const GpuProfile& gpu, Mode mode, const PlanSpec& plan);

}  // namespace kiln
