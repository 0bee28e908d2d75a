// Buffer assignment: gives values their places in memory, and keeps outputs from overwriting inputs too
// early.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "jit/fusion/partition.h"

namespace kiln {

// To ask for a computed value is to demand that it be stored, in the stage of the last anchor that it depends
// on. The outputs are demanded from the start.
class BufferAssignment {
 public:
  // `result` gets the workspace and the limits.
  BufferAssignment(const Problem& problem, Partition& result);

  // Where a later kernel finds a value.
  Operand locate(ValueId value, DType dtype);
  // The same for a kernel that can apply scales.
  Operand locate_scaled(ValueId value, DType dtype);
  // The same for pointwise ops, which also read through a concat or a gather.
  Operand locate_load(ValueId value);
  // The dtype in which a computed value loses nothing.
  DType exact_dtype(ValueId value) const;

  // Whether this is where other groups load its value from, in f32.
  bool is_unrounded_intermediate(const Placement& store) const;

  // What has been demanded of a node's stage. Stage -1 comes before all nodes.
  const std::vector<Placement>& demands(int node) const { return stages_[node + 1]; }
  // Moves that to `stores`.
  void take_demands(int node, std::vector<Placement>& stores);

 private:
  Operand locate_view(ValueId value, DType dtype);
  // A copy with no gaps, in another shape.
  Operand copy_of(ValueId value, DType dtype, const Shape& shape);
  void demand(const Placement& store);
  void demand_scatter(int node, const Operand& output);

  const Problem& problem_;
  Partition& result_;
  std::vector<std::vector<Placement>> stages_;
  std::map<std::pair<ValueId, DType>, Operand> intermediates_;
};

// An output that overwrites an input which a later group reads waits in the workspace until the end.
void protect_aliases(const Problem& problem, Partition& parts);

}  // namespace kiln
