// Graphs for the row engine.
#pragma once

#include <cstdint>
#include <vector>

#include "kiln/graph.h"

namespace kiln::test {

// Each has the symbol m for its rows.
Graph rms_norm_graph(std::int64_t rows, std::int64_t columns);  // with a residual
Graph softmax_graph(std::int64_t rows, Size columns);
Graph norm_backward_graph(std::int64_t rows, std::int64_t columns);
Graph cross_entropy_graph(std::int64_t rows, std::int64_t columns);
Graph quantized_norm_graph(std::int64_t rows, std::int64_t columns, std::int64_t block, DType scale_dtype);

// Between them, they use each way in which threads and blocks share a row.
std::vector<Graph> varied_row_graphs();

}  // namespace kiln::test
