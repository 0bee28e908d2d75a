// Puts NaN in the parts of an input that no correct kernel reads.
#pragma once

#include <cstdint>
#include <vector>

#include "jit/reference/instance.h"

namespace kiln::harness {

// Whether one of an input's first `axes` has a stride of 0, so that an unused place is also a used one.
bool shares_places(const reference::Instance& instance, ValueId input, int axes);

// A slot is all that has the same indices on the first `axes`, and `used` has a flag for each slot and then
// starts again. Leaves alone a value that is computed, or whose slots share places. Gives the bytes of the
// slots that `used` marks as unused, once.
std::int64_t poison_slots(const reference::Instance& instance, ValueId value, int axes,
                          const std::vector<reference::u8>& used);

}  // namespace kiln::harness
