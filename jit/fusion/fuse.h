// What joins a fusion group: its anchor's operands, a second GEMM, and the stores that its kernel can take.
#pragma once

#include <utility>
#include <vector>
#include "jit/fusion/buffers.h"
#include "jit/fusion/group.h"

namespace kiln {

// The anchor just before a product is its twin if the product's results need it, and it multiplies the same
// left operand by an input of the same shape and layout. Returns its node, or -1.
int find_dual_gemm(const Problem& problem, BufferAssignment& buffers, int node,
                   const std::vector<Placement>& results);

// Sets the group's operands and, for a product, its grouping and finishes.
void add_operands(FusionGroup& fusion, BufferAssignment& buffers);

// Moves the items that satisfy `wanted` out of `items`, asking about each once and in order.
template <class Item, class Predicate>
std::vector<Item> take_if(std::vector<Item>& items, Predicate wanted) {
  std::vector<Item> taken;
  std::vector<Item> left;
  for (Item& item : items) (wanted(item) ? taken : left).push_back(std::move(item));
  items = std::move(left);
  return taken;
}

// These stores, and the values of the group's totals and quantisations.
std::vector<Placement> results_of(const FusionGroup& fusion, std::vector<Placement> stores);

// These stores, and the values that these quantisations read.
std::vector<Placement> with_operands(std::vector<Placement> stores,
                                     const std::vector<Quantization>& quantizations);

// A product takes as many as its epilogue has room for.
void fuse_epilogue(FusionGroup& fusion, std::vector<Placement>& stores,
                   std::vector<Quantization>& quantizations);

// The other anchors write each result once. One with several uses goes through the workspace in f32.
void take_results(FusionGroup& fusion, std::vector<Placement>& stores,
                  const std::vector<Quantization>& quantizations);

// A quantising kernel has registers for one more value: a step of the chain that it computes anyway.
void take_store_on_the_way(FusionGroup& fusion, std::vector<Placement>& stores);

}  // namespace kiln
