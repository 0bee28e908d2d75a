// What the store keeps.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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
  std::string bounds = {};      // the bucket, in the order of the problem's sizes: "65..128"; empty for all
  std::string pin = {};         // the key of the pin that chose it, if one did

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
  double time_us = 0;  // infinite if the tuner ruled the candidate out

  // Whether both are of one candidate, at the same sizes on the same GPU, so that the later replaces the
  // other.
  bool repeats(const Timing& other) const;
  // Whether it was taken on this GPU, at sizes within these PlanRecord::bounds.
  bool lies_in(std::string_view gpu_name, std::string_view bounds) const;
  bool operator==(const Timing&) const = default;
};

// A person's choice of plan. It holds no hash and no bucket number, so it outlives upgrades.
struct Pin {
  std::string graph;  // as JSON
  std::string gpu;
  std::string sizes;  // in the graph's symbols: "m=65..128"
  std::string plan;
  std::int64_t made = 0;  // in microseconds since 1970; the newest pin that applies wins

  // Of all but `made`.
  Key key() const;
  bool operator==(const Pin&) const = default;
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

  Key key, problem, candidate;
  std::string build, name, plan, sizes, gpu, bounds;
  std::string pin;  // empty once that pin is gone
  std::string graph = {};
  std::vector<KernelUse> kernels = {};  // one for each cubin step

  // The latest timing that is of this plan, its sizes, and the least time of any other plan at those sizes.
  std::optional<double> time_us = {};
  std::string timed_sizes = {};
  std::optional<double> runner_up_us = {};

  // Takes its times from its problem's timings, which come oldest first.
  void take_times(const std::vector<Timing>& timings);
};

// All but its time. `candidate` is candidate_key(plan).
PlanSummary summarize(const PlanRecord& plan, const Key& candidate);

// The items of a record's sizes or bounds, which commas separate. They refer to `list`.
std::vector<std::string_view> items_of(std::string_view list);
// Timing::sizes as numbers, with -1 for what is not one.
std::vector<std::int64_t> parse_sizes(std::string_view sizes);
// Whether `value` lies in a range written "5", "5..8" or "5..".
bool in_range(std::string_view range, std::int64_t value);

template <class Unit = std::chrono::seconds>
std::int64_t since_1970() {
  return std::chrono::duration_cast<Unit>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace kiln
