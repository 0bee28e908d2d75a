// Warming: the buckets that some graphs' values fall in, and compiling their plans ahead of use.
#include "api/session/warm.h"
#include <algorithm>
#include <exception>
#include <map>
#include <set>
#include <system_error>
#include <thread>
#include "jit/launch/symbols.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Interval = std::pair<std::int64_t, std::int64_t>;

// The options' values of a symbol, or else the graph's.
std::vector<Interval> wanted_values(const GraphDef& graph, int symbol, const WarmOptions& options) {
  const std::string& name = graph.symbols[symbol];
  std::vector<Interval> wanted;
  const auto add_values = [&](const DimValues& dims) {
    if (!dims.contains(name)) return;
    for (const std::int64_t value : dims.at(name)) wanted.emplace_back(value, value);
  };
  if (options.ranges.contains(name)) wanted.push_back(options.ranges.at(name));
  add_values(options.dims);
  if (wanted.empty()) add_values(graph.dims);
  return wanted;
}

void check_symbols(List<Graph> graphs, const WarmOptions& options) {
  std::vector<std::string_view> known;
  for (const Graph& graph : graphs) {
    const GraphDef& def = GraphAccess::def(graph);
    const SymbolRules rules(def);
    for (int symbol = 0; symbol < std::ssize(def.symbols); ++symbol) {
      const std::string& name = def.symbols[symbol];
      if (std::find(known.begin(), known.end(), name) == known.end()) known.emplace_back(name);
      for (const auto& [first, last] : wanted_values(def, symbol, options)) {
        rules.check_range(symbol, first);
        rules.check_range(symbol, last);
        if (first > last)
          fail(ErrorCode::invalid_argument, "the range {}={}..{} is empty", name, first, last);
      }
    }
  }
  const auto check_name = [&](const std::string& name) {
    if (std::find(known.begin(), known.end(), name) != known.end()) return;
    fail(ErrorCode::invalid_argument, "no graph has the symbol {}{}", quote(name), suggest(name, known));
  };
  for (const auto& [name, values] : options.dims) check_name(name);
  for (const auto& [name, range] : options.ranges) check_name(name);
}

// The greatest value that is wanted in each bucket.
std::vector<std::int64_t> choose_values(const GraphDef& graph, const Request::Bucketed& axis,
                                        const WarmOptions& options) {
  std::map<std::int64_t, std::int64_t> chosen;  // by the bucket's bound
  for (const auto& [first, last] : wanted_values(graph, axis.symbol, options)) {
    for (const std::int64_t value : one_per_bucket(axis.bounds, first, last)) {
      std::int64_t& greatest = chosen[*std::lower_bound(axis.bounds.begin(), axis.bounds.end(), value)];
      greatest = std::max(greatest, value);
    }
  }
  if (chosen.empty()) {
    fail(ErrorCode::invalid_argument,
         "{0}: the choice of plan depends on {1}, which has no values; list them in the graph's \"dims\", or "
         "give them as in --dim {1}=1..4096",
         graph.name, graph.symbols[axis.symbol]);
  }
  std::vector<std::int64_t> values;
  values.reserve(chosen.size());
  for (const auto& [bound, value] : chosen) values.push_back(value);
  return values;
}

}  // namespace

std::vector<Target> list_targets(List<Graph> graphs, const WarmOptions& options) {
  check_symbols(graphs, options);
  std::vector<Target> targets;
  std::set<std::pair<Key, BucketId>> seen;
  for (const Graph& graph : graphs) {
    const auto request = std::make_shared<const Request>(graph, "");
    const GraphDef& def = request->def();
    std::vector<std::vector<std::int64_t>> choices;
    for (const auto& axis : request->bucketed()) choices.push_back(choose_values(def, axis, options));
    std::vector<std::int64_t> greatest(def.symbols.size(), Target::unset);
    for (int symbol = 0; symbol < std::ssize(greatest); ++symbol) {
      for (const auto& [first, last] : wanted_values(def, symbol, options))
        greatest[symbol] = std::max(greatest[symbol], last);
    }
    for_each_combination(*request, choices, greatest, [&](Values symbols) {
      if (seen.emplace(request->problem_key(), request->bucket(symbols)).second) {
        targets.push_back({request, {symbols.begin(), symbols.end()}});
      }
    });
  }
  return targets;
}

Warming::Warming(SessionState& session, List<Graph> graphs, const WarmOptions& options)
    : session_(session), options_(options) {
  if (options.jobs < 0) fail(ErrorCode::invalid_argument, "jobs is {}, but must be 0 or more", options.jobs);
  targets_ = list_targets(graphs, options);
  result.plans.resize(targets_.size());
}

void Warming::in_parallel(std::size_t count, const std::function<void(std::size_t)>& task) const {
  const std::size_t jobs = options_.jobs > 0 ? options_.jobs : std::thread::hardware_concurrency();
  std::atomic<std::size_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (std::size_t index = next++; index < count && !failed.test(); index = next++) task(index);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min(jobs, count)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start do all the work.
  }
  work();
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
}

void Warming::warm(std::size_t target, const Need& need) {
  const Resolution found = resolve(session_, targets_[target].request, targets_[target].symbols, need);
  // Another process may have cleared or evicted it already, as it may a moment later.
  std::optional<PlanSummary> summary = session_.store.summary(found.record->key);
  if (!summary) summary = summarize(*found.record, candidate_key(*found.record));

  // The machine that runs it may lack the library.
  std::optional<Resolution> stand_in;
  if (found.record->pin.empty() && found.record->variant.calls_vendor()) {
    stand_in = resolve(session_, targets_[target].request, targets_[target].symbols,
                       {.stored = true, .reconsidered = need.reconsidered, .without_vendors = true});
  }

  const std::lock_guard lock(mutex_);
  if (stand_in) {
    stand_ins_.push_back(stand_in->record->key);
    result.compiled += stand_in->compiled;
  }
  result.plans[target] = SessionAccess::describe(*summary);
  result.compiled += found.compiled;
  result.hits += found.built ? 0 : 1;
  if (options_.progress) options_.progress(result.plans[target], ++done_, static_cast<int>(targets_.size()));
}

WarmResult Warming::finish() {
  std::vector<Key> keys = stand_ins_;
  for (const PlanInfo& plan : result.plans) keys.push_back(Key::from_hex(plan.key).value());
  session_.store.require_kept(keys);
  return std::move(result);
}

WarmResult Session::warm(List<Graph> graphs, const WarmOptions& options) const {
  Warming warming(*state_, graphs, options);
  warming.in_parallel(warming.targets().size(),
                      [&](std::size_t target) { warming.warm(target, {.stored = true}); });
  return warming.finish();
}

}  // namespace kiln
