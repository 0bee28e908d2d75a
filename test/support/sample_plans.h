// Made-up records for a store.
#pragma once

#include <string>

#include "cache/format/records.h"

namespace kiln {

Key numbered_key(int number);
// Has every kind of slot. Its first kernel is shared by all samples, and its second is its own.
PlanRecord sample_plan(int number, std::size_t cubin_bytes = 6000);
Timing sample_timing(const PlanRecord& plan, const std::string& sizes, double time_us);

}  // namespace kiln
