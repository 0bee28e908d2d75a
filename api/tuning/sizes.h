// The concrete sizes at which a bucket is tuned.
#pragma once

#include <cstdint>
#include <vector>

#include "api/session/targets.h"

namespace kiln::tuning {

// A value for every symbol: those that were asked for, packed strides, and a pool that has a page for every
// entry of its table. Throws Error (invalid_argument) for any other symbol that has no value.
std::vector<std::int64_t> sizes_to_tune(const Target& target);

}  // namespace kiln::tuning
