// The GEMMs that one rank of a model runs, and the calls of kiln.torch that they become.
#pragma once

#include <cstdint>
#include <string>
#include <vector>
#include "api/model/config.h"
#include "api/ops/linear.h"

namespace kiln::model {

// How a model is served.
struct Deployment {
  std::int64_t ranks = 1;           // of tensor parallelism
  std::optional<DType> dtype = {};  // of the activations; else the config's
  std::int64_t max_tokens = 8192;   // in one step
  bool fused_qkv = false;
};

// Rows of k elements times weights [n, k].
struct Product {
  std::string name;
  std::int64_t n;
  std::int64_t k;
  bool bias = false;
  std::string activation = {};
  bool gated = false;       // activation(x w_gate) * (x w_up), with n columns in each
  std::int64_t groups = 0;  // of a grouped product
  std::int64_t rows_per_token = 1;
  WeightFormat format = {};
};

// One rank's heads. Key heads are copied where there are more ranks than heads.
struct Heads {
  std::int64_t query;
  std::int64_t key;
};

// Both throw Error (invalid_argument) if the ranks do not divide a dimension.
Heads heads_of_rank(const AttentionConfig& attention, std::int64_t ranks);
std::vector<Product> list_products(const Config& config, const Deployment& deployment);

// Whether the rows are quantised before the product.
bool has_fp8_rows(const Product& product);

// `dtype` is that of the activations.
ops::ScaledLinear scaled_op(const Product& product, DType dtype, std::int64_t rows);
ops::Quantize quantize_op(const Product& product, DType dtype, std::int64_t rows);

}  // namespace kiln::model
