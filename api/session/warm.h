// Warming: the buckets that some graphs' values fall in, and compiling their plans ahead of use.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>
#include "api/session/request.h"
#include "api/session/resolve.h"
#include "kiln/session.h"

namespace kiln {

// One bucket of one problem.
struct Target {
  static constexpr std::int64_t unset = -1;

  std::shared_ptr<const Request> request;
  // The greatest value that was asked for of each symbol, within the bucket; else `unset`.
  std::vector<std::int64_t> symbols;
};

// Each bucket of each problem once, for the options' values or else the graphs'. Throws Error
// (invalid_argument) for values that are wrong or missing.
std::vector<Target> list_targets(List<Graph> graphs, const WarmOptions& options);

// Finds or builds a plan for each bucket that some graphs' values fall in, and gathers the result.
class Warming {
 public:
  // Checks the options, and compiles nothing. The options must outlive it.
  Warming(SessionState& session, List<Graph> graphs, const WarmOptions& options);

  const std::vector<Target>& targets() const { return targets_; }

  // Runs task(0) to task(count - 1) on the options' jobs. After a task throws, no more start, and the first
  // exception is rethrown.
  void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task) const;

  // Finds or builds one target's plan, and reports progress. Safe to call from several threads.
  void warm(std::size_t target, const Need& need);
  // Throws Error (storage) if the cache could not hold all the plans.
  WarmResult finish();

  WarmResult result;

 private:
  SessionState& session_;
  const WarmOptions& options_;
  std::vector<Target> targets_;
  std::vector<Key> stand_ins_;  // Kiln's own plans, for buckets whose first choice is a vendor's
  std::mutex mutex_;
  int done_ = 0;
};

}  // namespace kiln
