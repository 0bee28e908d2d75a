// Renders attention's bias, score function and masks, and emits the launch that finds the blocks they hide.
#pragma once

#include <optional>

#include "jit/engines/attention/attention.h"

namespace kiln {

// Returns where the launch leaves a MaskSpan for each query or key. Without a mask function there is no
// launch.
std::optional<Location> add_mask_spans_step(PlanBuilder& plan, const Attention& attention,
                                            bool keys_are_rows);

// What attention/score_function.cuh reads.
void declare_functions(KernelBuilder& kernel, const Attention& attention,
                       const std::optional<Location>& mask_spans, bool stages_bias = false);

// Of attention/sm90/staged_bias.cuh, for one warp.
constexpr int staged_bias_bytes(int queries, int keys) { return queries * (2 * keys + 16); }

}  // namespace kiln
