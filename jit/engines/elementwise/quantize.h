// The engine of elementwise/quantize.cuh, which takes any block of any chain of pointwise ops.
#pragma once

#include <vector>

#include "jit/engines/engine.h"
#include "jit/fusion/group.h"

namespace kiln {

struct Handover {
  FusionGroup kept;                // stores the values that it does not quantise in the workspace, as f32
  std::vector<FusionGroup> later;  // quantise them from there
};

Handover hand_over_quantizations(const Engine& engine, const FusionGroup& fusion, WorkspaceLayout& workspace);

}  // namespace kiln
