// Which of a stage's stores and quantisations a group's own kernel takes. Each function moves them out of the
// lists that it is given, and leaves the rest for later groups.
#pragma once

#include <utility>
#include <vector>

#include "jit/engines/group.h"

namespace kiln {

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
std::vector<Placement> results_of(const Group& group, std::vector<Placement> stores);

// These stores, and the values that these quantisations read.
std::vector<Placement> with_operands(std::vector<Placement> stores,
                                     const std::vector<Quantization>& quantizations);

// A product takes as many as its epilogue has room for.
void fuse_epilogue(Group& group, std::vector<Placement>& stores, std::vector<Quantization>& quantizations);

// The other anchors write each result once. One with several uses goes through the workspace in f32.
void take_results(Group& group, std::vector<Placement>& stores,
                  const std::vector<Quantization>& quantizations);

// A quantising kernel has registers for one more value: a step of the chain that it computes anyway.
void take_store_on_the_way(Group& group, std::vector<Placement>& stores);

}  // namespace kiln
