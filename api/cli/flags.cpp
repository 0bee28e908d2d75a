// A command's flags, and the graphs and sizes that they select.
#include "api/cli/flags.h"

#include <llvm/ADT/SetVector.h>
#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/CommandLine.h>

#include <algorithm>
#include <deque>
#include <set>

#include "api/cli/terminal.h"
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

namespace cl = llvm::cl;

// Options are registered by address, and a deque never moves them.
struct Flags::State {
  cl::OptionCategory category{"Command"};
  std::deque<cl::opt<bool>> toggles;
  std::deque<cl::opt<std::string>> texts;
  std::deque<cl::list<std::string>> lists;
};

Flags::Flags()
    : state_(std::make_unique<State>()),
      cache_(text("cache", "DIR",
                  "The cache folder (default: KILN_CACHE_DIR, else kiln in the user's cache folder)")),
      gpu_(text("gpu", "NAME", "The GPU to plan for, such as h100 or sm_86:72 (default: the one present)")),
      mode_(text("mode", "MODE", "own, best or fallback (default: KILN_MODE, else best)")),
      json_(toggle("json", "Print the results as one JSON object")) {}

Flags::~Flags() = default;

const bool& Flags::toggle(const char* name, const char* help) {
  return state_->toggles
      .emplace_back(llvm::StringRef(name), cl::desc(help), cl::ZeroOrMore, cl::cat(state_->category))
      .getValue();
}

const std::string& Flags::text(const char* name, const char* value_name, const char* help) {
  return state_->texts.emplace_back(llvm::StringRef(name), cl::value_desc(value_name), cl::desc(help),
                                    cl::ZeroOrMore, cl::cat(state_->category));
}

const std::vector<std::string>& Flags::repeated(const char* name, const char* value_name, const char* help) {
  return state_->lists.emplace_back(llvm::StringRef(name), cl::value_desc(value_name), cl::desc(help),
                                    cl::cat(state_->category));
}

std::vector<std::string> Flags::parse(const Invocation& invocation, const Operands& operands) {
  const std::string usage = fmt::format("{}{}", operands.name, operands.most > 1 ? "..." : "");
  const cl::list<std::string>& given =
      state_->lists.emplace_back(cl::Positional, cl::desc(usage), cl::cat(state_->category));
  cl::HideUnrelatedOptions(state_->category);
  cl::SetVersionPrinter([](llvm::raw_ostream& out) { out << "kiln " << version() << '\n'; });

  const std::string program = fmt::format("kiln {}", invocation.command);
  std::vector<const char*> words{program.c_str()};
  words.insert(words.end(), invocation.arguments.begin(), invocation.arguments.end());
  std::string complaints;
  llvm::raw_string_ostream stream(complaints);
  const bool parsed =
      cl::ParseCommandLineOptions(static_cast<int>(words.size()), words.data(),
                                  fmt::format("{} {}\n", program, invocation.summary), &stream);
  print_lines(stream.str(), stderr);
  if (!parsed) fail(ErrorCode::invalid_argument, "the flags are not valid");

  // An unset shell variable must not turn `clear --all --cache "$dir"` on the default cache, nor make the
  // next flag a value.
  for (const cl::opt<std::string>& flag : state_->texts) {
    if (flag.getNumOccurrences() == 0 || (!flag.empty() && !flag.starts_with("--"))) continue;
    fail(ErrorCode::invalid_argument, "--{} needs a value", flag.ArgStr.str());
  }
  if (given.size() < operands.least)
    fail(ErrorCode::invalid_argument, "usage: {} {} [FLAGS]", program, usage);
  if (given.size() > operands.most) {
    fail(ErrorCode::invalid_argument, "{} takes {}, but was also given {}", invocation.command,
         operands.most == 0 ? "only flags" : "one " + usage, quote(given[operands.most]));
  }
  return {given.begin(), given.end()};
}

Session Flags::open_session(std::optional<bool> compile) const {
  const auto log = [](LogLevel level, std::string_view message) {
    note("kiln: {}{}", level == LogLevel::warning ? "warning: " : "", message);
  };
  return Session({.cache_dir = cache_,
                  .gpu = gpu_,
                  .mode = mode_.empty() ? std::nullopt : std::optional(parse_mode(mode_)),
                  .compile = compile,
                  .log_sink = log});
}

std::optional<std::int64_t> parse_count(std::string_view text) {
  std::int64_t count = 0;
  if (text.starts_with('-') || llvm::StringRef(text).getAsInteger(10, count)) return std::nullopt;
  return count;
}

int parse_positive(std::string_view flag, const std::string& text) {
  constexpr std::int64_t most = 1 << 24;
  const std::int64_t count = parse_count(text).value_or(0);
  if (count < 1 || count > most)
    fail(ErrorCode::invalid_argument, "--{} is {}, but must be a whole number from 1 to {}", flag, text,
         most);
  return static_cast<int>(count);
}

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
      max_sms(flags.text("max-sms", "N", "Keep GEMMs and attention to this many SMs")),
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
