// Which of a stage's stores and quantisations a group's own kernel takes.
#include "jit/engines/fusion.h"

#include <algorithm>

#include "jit/engines/chain.h"

namespace kiln {
namespace {

// A result that other groups load, unrounded.
bool is_intermediate(const Placement& store, const std::vector<ValueId>& results) {
  return store.operand.location.tensor == Location::workspace && store.operand.dtype == DType::f32 &&
         std::count(results.begin(), results.end(), store.value) > 0;
}

}  // namespace

std::vector<Placement> results_of(const Group& group, std::vector<Placement> stores) {
  for (const Total& total : group.totals) stores.push_back({total.value, total.destination});
  return with_operands(std::move(stores), group.quantizations);
}

std::vector<Placement> with_operands(std::vector<Placement> stores,
                                     const std::vector<Quantization>& quantizations) {
  for (const Quantization& one : quantizations) stores.push_back({one.value, one.data});
  return stores;
}

void fuse_epilogue(Group& group, std::vector<Placement>& stores, std::vector<Quantization>& quantizations) {
  const std::vector<ValueId> products = group.products();
  const auto try_adding = [&](auto& list, const auto& item, const Shape& shape) {
    list.push_back(item);
    const bool fits = shape == group.shape &&
                      can_fuse(*group.problem, results_of(group, group.stores), std::ssize(products));
    if (!fits) list.pop_back();
    return fits;
  };
  group.stores = take_if(stores, [&](const Placement& store) { return is_intermediate(store, products); });
  take_if(stores,
          [&](const Placement& store) { return try_adding(group.stores, store, store.operand.shape); });
  take_if(quantizations,
          [&](const Quantization& one) { return try_adding(group.quantizations, one, one.data.shape); });
}

void take_results(Group& group, std::vector<Placement>& stores,
                  const std::vector<Quantization>& quantizations) {
  const std::vector<ValueId>& results = group.anchor->outputs;
  const std::vector<Placement> all = with_operands(stores, quantizations);
  group.stores = take_if(stores, [&](const Placement& store) {
    const auto uses = [&](const Placement& other) {
      return chain_of(*group.problem, {other}).leaves.contains(store.value);
    };
    const bool is_result = std::count(results.begin(), results.end(), store.value) > 0;
    return is_intermediate(store, results) || (is_result && store.operand.element_bytes() > 1 &&
                                               std::count_if(all.begin(), all.end(), uses) == 1);
  });
}

void take_store_on_the_way(Group& group, std::vector<Placement>& stores) {
  const Chain chain = chain_of(*group.problem, results_of(group, {}));
  const auto found = std::find_if(stores.begin(), stores.end(), [&](const Placement& store) {
    return store.operand.shape == group.shape &&
           chain.nodes.contains(group.problem->values[store.value].producer);
  });
  if (found == stores.end()) return;
  group.stores = {*found};
  stores.erase(found);
}

}  // namespace kiln
