// Puts NaN in the parts of an input that no correct kernel reads.
#include "api/harness/poison.h"

#include <algorithm>

#include "jit/graph/origins.h"
#include "reference/contents.cuh"

namespace kiln::harness {

bool shares_places(const reference::Instance& instance, ValueId input, int axes) {
  const reference::Extents strides = instance.extents(input_of(instance.graph, input)->strides);
  for (int axis = 0; axis < axes; ++axis) {
    if (strides[axis] == 0 && instance.input(input).shape[axis] > 1) return true;
  }
  return false;
}

std::int64_t poison_slots(const reference::Instance& instance, ValueId value, int axes,
                          const std::vector<reference::u8>& used) {
  if (!input_of(instance.graph, value) || used.empty() || shares_places(instance, value, axes)) return 0;
  const reference::Tensor& target = instance.input(value);
  const std::int64_t slot_elements = target.stride[axes - 1];
  const reference::Memory flags = instance.processor.copy_of<reference::u8>(used);
  instance.processor.run(reference::PoisonSlots{flags.get(), std::ssize(used), slot_elements, target},
                         target.count());
  return target.format.bytes_for(std::count(used.begin(), used.end(), 0) * slot_elements);
}

}  // namespace kiln::harness
