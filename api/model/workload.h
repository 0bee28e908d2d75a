// The GEMMs and attention of one rank of a model, as the graphs that kiln.torch asks for.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "api/model/config.h"
#include "jit/target/gpu_profile.h"
#include "kiln/graph.h"
#include "kiln/mode.h"

namespace kiln::model {

// How a model is served.
struct Deployment {
  std::int64_t ranks = 1;           // of tensor parallelism
  std::optional<DType> dtype = {};  // of the activations; else the config's
  std::int64_t max_tokens = 8192;   // in one step
  bool fused_qkv = false;
};

// Rows of k elements times weights [n, k].
struct Gemm {
  std::string name;
  std::int64_t n;
  std::int64_t k;
  bool bias = false;
  std::string activation = {};
  bool gated = false;       // activation(x w_gate) * (x w_up), with n columns in each
  std::int64_t groups = 0;  // of a grouped GEMM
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
std::vector<Gemm> list_gemms(const Config& config, const Deployment& deployment);

struct Workload {
  std::vector<Graph> graphs;  // each with the sizes to warm
  std::vector<Skipped> skipped;
};

// Layers that share a problem share a graph, which is named after them all.
Workload derive_workload(const Config& config, const Deployment& deployment);

// From a config.json, or the folder that holds one. Every error starts with the path.
Workload load_workload(std::string path, const Deployment& deployment);

// Skips the graphs that no engine serves on this GPU.
void skip_unserved(Workload& workload, const GpuProfile& gpu, Mode mode);

}  // namespace kiln::model
