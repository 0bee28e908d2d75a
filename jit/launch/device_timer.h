// Times work on the GPU fairly. A GPU at its power limit is faster or slower by what ran before, so the
// candidates take turns.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "jit/launch/device_handles.h"

namespace kiln {

// Puts one run on the stream, over the tensors of this copy.
using Candidate = std::function<void(int copy)>;

// Microseconds for one run of each candidate: the median over replays of a CUDA graph that goes round the
// copies from 0 to copies - 1.
std::vector<double> time_interleaved(const DeviceStream& stream, std::span<const Candidate> candidates,
                                     int copies, double budget_ms_each);

}  // namespace kiln
