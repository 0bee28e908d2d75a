// Renders a group's pointwise ops, loads and stores as the struct that tile/epilogue.cuh describes.
#pragma once

#include "jit/engines/frame.h"

namespace kiln {

// With `box_columns`, outputs are stored by TMA, in boxes of 16 rows; without, through Views.
void render_epilogue(KernelBuilder& kernel, const Group& group, const Frame& frame, int box_columns = 0);

}  // namespace kiln
