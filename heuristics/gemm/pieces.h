// Shares out a bucket's rows among kernels. Tiles and waves come in whole numbers, so the kernel that suits a
// bucket's last row can lose a quarter of its speed near the first.
#pragma once

#include <functional>

#include "heuristics/rule.h"

namespace kiln {

// Resolved choices by their estimated time at so many rows.
using EstimateAt = std::function<Shortlist(std::int64_t rows)>;

// Sets the context's pieces, where the problem's size `size` is the GEMM's rows.
void offer_pieces(RankingContext& context, int size, const EstimateAt& estimate);

}  // namespace kiln
