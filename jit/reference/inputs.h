// Makes a graph's inputs: about normal, valid where an op reads indices, and NaN where no kernel may read.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "jit/reference/arrays.h"
#include "jit/reference/trial_options.h"

namespace kiln::reference {

// Whether one of an input's first `axes` has a stride of 0, so that an unused place is also a used one.
bool shares_places(const Instance& instance, ValueId input, int axes);

// A slot is all that has the same indices on the first `axes`, and `used` has a flag for each slot and then
// starts again. Leaves alone a value that is computed, or whose slots share places. Gives the bytes of the
// slots that `used` marks as unused, once.
std::int64_t poison_slots(const Instance& instance, ValueId value, int axes, const std::vector<u8>& used);

std::vector<double> make_offsets(const Instance& instance, const Node& gemm, GroupSizes sizes,
                                 std::mt19937_64& random);

// Puts NaN in the data and the scales that belong to no group, unless another op reads them.
void poison_spare_lines(const Instance& instance, const Node& gemm);

// O and LSE from the reference, not yet rounded.
std::vector<Tensor> saved_results(const Instance& instance, const Node& backward);

struct Inputs {
  std::vector<Tensor> tensors;    // dense, in binding order
  std::int64_t unused_bytes = 0;  // in slots of K and V that no sequence uses, which hold NaN
};

// For an instance that has none yet. Throws Error (invalid_argument) for given contents that do not fit the
// graph.
Inputs make_inputs(const Instance& instance, const TrialOptions& options);

}  // namespace kiln::reference
