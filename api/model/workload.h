// The graphs that kiln.torch asks for when it runs a model.
#pragma once

#include <string>
#include <vector>

#include "api/model/layers.h"
#include "jit/target/gpu_profile.h"
#include "kiln/graph.h"
#include "kiln/mode.h"

namespace kiln::model {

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
