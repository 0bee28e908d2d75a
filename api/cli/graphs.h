// The graphs that a command works on, and the sizes that it takes them at.
#pragma once

#include <string>
#include <vector>

#include "kiln/graph.h"

namespace kiln::cli {

struct GraphSource {
  std::string origin;  // for messages
  std::vector<Graph> graphs;
};

// Gives the graphs the values of each --dim. A range stands for its two ends and for the greatest value of
// each bucket between them.
std::vector<Graph> with_dims(std::vector<GraphSource> sources, const std::vector<std::string>& dims);
// The same for graph files.
std::vector<Graph> load_graphs(const std::vector<std::string>& paths, const std::vector<std::string>& dims);

// One value for each symbol that has some. It refers to the graph's symbols.
using Sizes = std::vector<Dim>;

// Every combination of the graph's values, with the last symbol changing fastest.
std::vector<Sizes> combinations(const Graph& graph);

// "b=1 s=512"
std::string show_sizes(const Sizes& sizes);

}  // namespace kiln::cli
