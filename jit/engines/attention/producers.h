// The host's side of attention/sm90/forward_producer.cuh: the warps that schedule tiles and load them with
// TMA.
#pragma once

#include "jit/engines/attention/attention.h"

namespace kiln {

// Why they cannot load this attention.
Unsupported beyond_producers(const FusionGroup& fusion);
// The same, for an engine that takes no wide heads.
Unsupported inspect_tma_attention(const FusionGroup& fusion);

struct Producers {
  int tile_n, stages, q_stages;
  const Operand& values;  // V, or a widened copy of it
  bool widens_v;
  bool reads_once;  // K and V
  bool dynamic_schedule;
};

void declare_producers(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                       const AttentionTiling& tiling, const Producers& producers);

}  // namespace kiln
