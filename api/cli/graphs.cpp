// The graphs that a command works on, and the sizes that it takes them at.
#include "api/cli/graphs.h"

#include <llvm/ADT/SetVector.h>
#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <set>

#include "api/session/request.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln::cli {
namespace {

struct Interval {
  std::int64_t first;
  std::int64_t last;
};
using Intervals = std::map<std::string, std::vector<Interval>>;

Intervals parse_dims(const std::vector<std::string>& dims) {
  Intervals intervals;
  for (const std::string& dim : dims) {
    const auto [symbol, values] = llvm::StringRef(dim).split('=');
    llvm::SmallVector<llvm::StringRef> items;
    values.split(items, ',');
    for (const llvm::StringRef item : items) {
      const auto [low, high] = item.split("..");
      const auto first = parse_count(low.trim());
      const auto last = item.contains("..") ? parse_count(high.trim()) : first;
      if (!first || !last) {
        fail(ErrorCode::invalid_argument,
             "--dim {}: expected a symbol with whole numbers or ranges, as in m=1,16,4096 or m=1..8192; each "
             "symbol takes its own --dim",
             dim);
      }
      if (*first > *last)
        fail(ErrorCode::invalid_argument, "--dim {}: the range {} is empty", dim, item.str());
      intervals[symbol.trim().str()].push_back({*first, *last});
    }
  }
  return intervals;
}

std::vector<std::int64_t> values_in(const std::vector<Interval>& intervals, const Request& request,
                                    std::string_view symbol) {
  llvm::SetVector<std::int64_t, std::vector<std::int64_t>, std::set<std::int64_t>> values;
  for (const auto& [first, last] : intervals) {
    for (const std::int64_t value : request.cover(symbol, first, last)) values.insert(value);
  }
  return values.takeVector();
}

void apply(const Intervals& intervals, Graph& graph) {
  const Request request(graph, "");
  const std::vector<std::string>& symbols = request.def().symbols;
  // The values that are about to go must not count against the limits.
  std::erase_if(GraphAccess::def(graph).dims,
                [&](const auto& entry) { return intervals.contains(entry.first); });
  for (const std::string& symbol : symbols) {
    const auto found = intervals.find(symbol);
    if (found != intervals.end()) graph.set_dims(symbol, values_in(found->second, request, symbol));
  }
}

}  // namespace

std::vector<Graph> with_dims(std::vector<GraphSource> sources, const std::vector<std::string>& dims) {
  const Intervals intervals = parse_dims(dims);
  std::vector<Graph> graphs;
  std::set<std::string> known;
  for (GraphSource& source : sources) {
    for (Graph& graph : source.graphs) {
      const std::vector<std::string>& symbols = GraphAccess::def(graph).symbols;
      known.insert(symbols.begin(), symbols.end());
      try {
        apply(intervals, graph);
      } catch (const Error& error) {
        fail(error.code(), "{} with --dim: {}", source.origin, error.what());
      }
      graphs.push_back(std::move(graph));
    }
  }
  for (const auto& [symbol, values] : intervals) {
    if (known.contains(symbol)) continue;
    fail(ErrorCode::invalid_argument, "--dim: {} is not a symbol of {}{}", quote(symbol),
         sources.size() == 1 ? sources[0].origin : "any of the graphs",
         suggest(symbol, {known.begin(), known.end()}));
  }
  return graphs;
}

GraphFlags::GraphFlags(Flags& flags)
    : dims(flags.repeated("dim", "SYMBOL=VALUES",
                          "Replaces the graph's values of a symbol: m=1,16,4096 or m=1..8192")),
      max_sms(flags.text("max-sms", "N", "Keep products and attention to this many SMs")),
      batch_invariant(flags.toggle("batch-invariant", "Give a row the same bits in a batch of any size")) {}

void GraphFlags::constrain(Graph& graph) const {
  Constraints constraints = graph.constraints();
  if (!max_sms.empty()) constraints.max_sms = parse_positive("max-sms", max_sms);
  if (batch_invariant) constraints.batch_invariant = true;
  graph.set_constraints(constraints);
}

Graph GraphFlags::load(const std::string& path) const {
  Graph graph = Graph::from_file(path);
  constrain(graph);
  return with_dims({{path, {graph}}}, dims).front();
}

std::vector<Sizes> combinations(const Graph& graph) {
  std::vector<Sizes> all(1);
  for (const auto& [symbol, values] : graph.dims()) {
    std::vector<Sizes> longer;
    for (const Sizes& start : all) {
      for (const std::int64_t value : values) longer.emplace_back(start).push_back({symbol, value});
    }
    all = std::move(longer);
  }
  return all;
}

std::string show_sizes(const Sizes& sizes) {
  return join(sizes, " ", [](const Dim& dim) { return fmt::format("{}={}", dim.symbol, dim.value); });
}

}  // namespace kiln::cli
