// Turns a plan into its kernels' source and its tables. Needs neither a GPU nor NVRTC.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jit/codegen/plan_builder.h"
#include "jit/engines/engine.h"
#include "jit/fusion/partition.h"

namespace kiln {

// What takes the place of a GEMM's choice up to some number of rows, and from the piece before it.
struct Piece {
  std::size_t group;
  std::int64_t most_rows;
  Choice choice;

  bool operator==(const Piece&) const = default;
};

// A choice for each fusion group of a partition.
struct PlanSpec {
  // Throws Error (invalid_argument) for a malformed name, or an unknown engine or knob.
  static PlanSpec parse(std::string_view name);
  // The choices' names, joined by "+", as the store and the command line have it. A group's pieces come
  // before its choice, as in "a<=576|b<=640|c".
  std::string name() const;
  bool calls_vendor() const;
  bool is_unproven() const;

  bool operator==(const PlanSpec&) const = default;

  std::vector<Choice> choices;
  std::vector<Piece> pieces = {};  // by group, and then by rows
};

bool takes_pieces(const FusionGroup& fusion);

// Parses a name and resolves its knobs. Throws Error (unsupported), with the reason, if the plan does not
// serve the partition.
PlanSpec resolve_plan(const Partition& parts, const GpuProfile& gpu, std::string_view name);

// Takes a plan that was ranked or resolved for this partition.
EmittedPlan emit_plan(const Partition& parts, const GpuProfile& gpu, PlanSpec spec);

// Partitions, resolves and emits.
EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name);

}  // namespace kiln
