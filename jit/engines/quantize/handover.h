// Lets every product engine serve a group with quantisations, whether or not its kernel can apply them.
#pragma once

#include <vector>

#include "jit/engines/engine.h"
#include "jit/engines/workspace.h"

namespace kiln {

struct Handover {
  Group kept;                // stores the values that it does not quantise in the workspace, as f32
  std::vector<Group> later;  // quantise them from there
};

Handover hand_over_quantizations(const Engine& engine, const Group& group, WorkspaceLayout& workspace);

}  // namespace kiln
