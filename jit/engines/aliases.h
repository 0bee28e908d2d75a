// Keeps outputs from overwriting inputs too early.
#pragma once

#include "jit/engines/partition.h"

namespace kiln {

// An output that overwrites an input which a later group reads waits in the workspace until the end.
void protect_aliases(const Problem& problem, Partition& parts);

}  // namespace kiln
