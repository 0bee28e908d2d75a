// Attention's score and mask functions: pointwise ops of the graph, over arguments that only attention gives.
#pragma once

#include <vector>

#include "jit/graph/ops/rules.h"

namespace kiln {

// Refuses a value that exists only inside attention.
void check_reads_no_score(const Rules& rules, ValueId value);

// Of an op's results. Refuses an op that cannot be part of a function, if it reads the arguments of one.
ScoreUse score_use_of(const Rules& rules, const Op& op, const std::vector<ValueId>& inputs);

// The nodes behind these values that read an argument, in order. Absent values are skipped.
std::vector<int> score_nodes(const Dataflow& graph, List<ValueId> values);

}  // namespace kiln
