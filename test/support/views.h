// Graphs with views.
#pragma once

#include <vector>

#include "kiln/graph.h"

namespace kiln::test {

// From tokens to the output projection, as a model has them: an embedding, one GEMM for q, k and v, rotary
// positions from a table, and attention.
Graph attention_layer_graph();

// A few random views among pointwise ops, reductions and GEMMs, on inputs of several dtypes and layouts.
Graph random_view_graph(unsigned seed);

// A GEMM by a concat of three weights.
Graph joined_weights_graph(std::int64_t rows);

}  // namespace kiln::test
