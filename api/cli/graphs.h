// The graphs that a command works on, and the sizes that it takes them at.
#pragma once

#include <string>
#include <vector>

#include "api/cli/flags.h"
#include "kiln/graph.h"

namespace kiln::cli {

struct GraphSource {
  std::string origin;  // for messages
  std::vector<Graph> graphs;
};

// Gives the graphs the values of each --dim. A range stands for its two ends and for the greatest value of
// each bucket between them.
std::vector<Graph> with_dims(std::vector<GraphSource> sources, const std::vector<std::string>& dims);

// The flags that change a command's graphs.
struct GraphFlags {
  explicit GraphFlags(Flags& flags);

  bool any() const { return !dims.empty() || !max_sms.empty() || batch_invariant; }
  // Adds the constraints that were given to the graph's own.
  void constrain(Graph& graph) const;
  // A graph file, with its constraints and its values of --dim.
  Graph load(const std::string& path) const;

  const std::vector<std::string>& dims;
  const std::string& max_sms;
  const bool& batch_invariant;
};

// One value for each symbol that has some. It refers to the graph's symbols.
using Sizes = std::vector<Dim>;

// Every combination of the graph's values, with the last symbol changing fastest.
std::vector<Sizes> combinations(const Graph& graph);

// "b=1 s=512"
std::string show_sizes(const Sizes& sizes);

}  // namespace kiln::cli
