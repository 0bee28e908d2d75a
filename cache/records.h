// What the store keeps.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jit/launch/kernel.h"
#include "jit/launch/variant.h"
#include "jit/support/hash.h"

namespace kiln {

struct PlanRecord {
  Key key;
  Key problem;        // the canonical graph alone, which outlives builds and buckets
  std::string build;  // build_digest() of the Kiln that made it
  std::string name;   // the graph's
  std::string graph;  // as JSON, so that a stale plan can be rebuilt
  std::string sizes;  // the bucket, in the graph's symbols: "m=65..128"
  std::string gpu;
  Variant variant;
  std::vector<Kernel> kernels;  // indexed by Step::kernel

  bool operator==(const PlanRecord&) const = default;
};

// Names what a timing was taken of: the kernels, their tables and their launch shapes.
Key candidate_key(const PlanRecord& plan);

// Kept apart from plans: a timing stays true when another candidate is chosen.
struct Timing {
  Key problem;
  Key candidate;
  std::string plan;   // the candidate's name
  std::string sizes;  // concrete, in the order of the problem's sizes: "128,4096"
  std::string gpu;
  double time_us = 0;

  bool operator==(const Timing&) const = default;
};

// A plan as `list` shows it, which reads no cubin.
struct PlanSummary {
  struct KernelUse {
    Key key;
    std::int64_t bytes = 0;
    int registers = 0;
    int spill_bytes = 0;
    int shared_bytes = 0;
  };

  Key key;
  std::string build, name, plan, sizes, gpu;
  std::optional<double> time_us;   // the latest timing of its candidate on its GPU
  std::vector<KernelUse> kernels;  // one for each step
};

}  // namespace kiln
