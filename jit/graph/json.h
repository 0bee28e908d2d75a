// Graph files.
#pragma once

#include <string>
#include <string_view>

#include "kiln/graph.h"

namespace kiln {

// Graph::from_file, for text that has been read already.
Graph graph_in_file(std::string_view text, const std::string& path);

}  // namespace kiln
