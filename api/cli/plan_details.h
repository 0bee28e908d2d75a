// Reads a stored plan back into the words of its graph.
#pragma once

#include <string_view>

#include "api/cli/reports.h"

namespace kiln::cli {

PlanDetails read_details(const Session& session, std::string_view key_prefix, bool with_source);

}  // namespace kiln::cli
