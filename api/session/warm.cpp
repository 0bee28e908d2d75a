// Compiles graphs into the cache ahead of their use.
#include "api/session/warm.h"

#include <algorithm>
#include <exception>
#include <system_error>
#include <thread>

#include "jit/support/fail.h"

namespace kiln {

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

void Warming::settle(std::size_t target, const Need& need) {
  const Resolution found = resolve(session_, targets_[target].request, targets_[target].symbols, need);
  // Another process may have cleared or evicted it already, as it may a moment later.
  std::optional<PlanSummary> summary = session_.store.summary(found.record->key);
  if (!summary) summary = summarize(*found.record, candidate_key(*found.record));

  const std::lock_guard lock(mutex_);
  result.plans[target] = SessionAccess::describe(*summary);
  result.compiled += found.compiled;
  result.hits += found.built ? 0 : 1;
  if (options_.progress) options_.progress(result.plans[target], ++done_, static_cast<int>(targets_.size()));
}

WarmResult Session::warm(List<Graph> graphs, const WarmOptions& options) const {
  Warming warming(*state_, graphs, options);
  warming.in_parallel(warming.targets().size(),
                      [&](std::size_t target) { warming.settle(target, {.stored = true}); });
  return std::move(warming.result);
}

}  // namespace kiln
