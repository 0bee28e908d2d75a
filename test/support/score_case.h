// Padding, biases, masks, score functions and dropout, for cases of attention and of its backward pass.
#pragma once

#include <string>

#include "kiln/graph.h"

namespace kiln {

struct ScoreCase {
  enum Bias { no_bias, of_each_score, shared_by_batch, of_each_key };
  enum Mask { no_mask, matrix, documents, chunks, prefix, stripes_by_head };
  enum Function { no_function, alibi, curved, every_op };

  struct Extents {
    int batch, heads, queries, keys;
  };

  bool used_queries = false, starts = false;
  Bias bias = no_bias;
  Mask mask = no_mask;
  Function function = no_function;
  double dropout = 0;

  // Packed and paged sequences cannot have these.
  bool has_tensors_of_tokens() const { return bias != no_bias || mask == matrix || mask == documents; }

  // Declares the inputs used_q, starts, bias, mask, documents_q, documents_k, prefix, slopes and seed, as
  // needed.
  void add_to(Graph& graph, AttentionOptions& options, const Extents& extents) const;
  std::string describe() const;
};

}  // namespace kiln
