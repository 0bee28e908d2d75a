// Times work on the GPU as a job would see it. Long work runs into the power limit, and then at a clock that
// its own draw decides, so each candidate runs alone. Short work takes turns, which is quicker.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "jit/launch/device_handles.h"

namespace kiln {

// Puts one run on the stream, over the tensors of this copy.
using Candidate = std::function<void(int copy)>;

// Microseconds for one run of each candidate, measured over replays of a CUDA graph that goes round the
// copies from 0 to copies - 1.
std::vector<double> time_candidates(const DeviceStream& stream, std::span<const Candidate> candidates,
                                    int copies, double budget_ms_each);

}  // namespace kiln
