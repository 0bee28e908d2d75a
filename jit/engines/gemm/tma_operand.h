// The host's side of gemm/sm90/producer.cuh: an operand that TMA brings to the stages of a pipeline.
#pragma once

#include <string>

#include "jit/engines/gemm/gemm.h"

namespace kiln {

// The elements in a row of a box, which is one swizzle of 128 bytes long.
inline int swizzle_columns(const Operand& operand) { return 128 / operand.element_bytes(); }

// Why `sharers` blocks cannot fetch a tile of this extent.
Unsupported operand_misfit(const GemmOperand& factor, int extent, int sharers);

// A or B, as gemm/sm90/stage.cuh describes it.
struct TmaOperand {
  const GemmOperand& factor;
  std::string_view type, map;
  int extent;       // in a tile
  int sharers = 1;  // the blocks that fetch it together
  int scale_run = 0;
  int overlap_unit = 0;
  bool evict_first = false;  // no other tile needs its data, so it should not push anything out of L2
  int pieces = 1;            // of a tile's rows, which are fetched only if they are live
  std::string more_members = {};
  int holders = 1;                    // the blocks that each hold a part of it
  std::optional<DType> element = {};  // if it is not the factor's dtype
  std::optional<Expr> width = {};     // of a flexible tile
};

// `is_resident`: the other side is read once, so this one stays in L2.
void declare_tma_operand(KernelBuilder& kernel, const TmaOperand& side, const std::vector<Axis>& batch,
                         int tile_k, bool is_resident);

// A member function that points to the scale of an element, if there are scales. `extent` and `k` are the
// expressions for the operand's extents.
std::string render_scale_address(KernelBuilder& kernel, const std::string& name, const GemmOperand& factor,
                                 const std::vector<Axis>& batch, std::string_view extent, std::string_view k);

}  // namespace kiln
