// Times the candidates that have no stored timing, and lets the timings choose each bucket's plan.
#include "api/tuning/tune.h"
#include <cmath>
#include <mutex>
#include "api/session/assembler.h"
#include "api/session/warm.h"
#include "api/tuning/candidates.h"
#include "api/tuning/checker.h"
#include "api/tuning/trial.h"
#include "jit/compile/functions.h"
#include "jit/launch/device_handles.h"
#include "jit/support/fail.h"

namespace kiln::tuning {

std::vector<Outcome> benchmark_on_gpu(const Benchmark& benchmark) {
  // The rule plans for full sequences too, and one short draw would decide a small batch.
  Trial trial(benchmark.plans.front().graph(), benchmark.dims, {.full_sequences = true});
  std::vector<Plan> compared = benchmark.plans;
  if (benchmark.proven) compared.insert(compared.begin(), *benchmark.proven);
  // The reference takes far more time and memory, so it runs only if the plans disagree.
  const bool disagree = !trial.agree(compared);

  std::vector<Outcome> outcomes;
  std::vector<Plan> right;
  for (const Plan& plan : benchmark.plans) {
    const Verdict verdict = disagree ? trial.check(plan) : Verdict{.passed = true};
    outcomes.push_back({verdict.passed ? 0 : HUGE_VAL, verdict.message});
    if (verdict.passed) right.push_back(plan);
  }
  if (right.empty()) return outcomes;
  const std::vector<double> times =
      trial.time(right, benchmark.budget_ms / static_cast<double>(right.size()));
  for (auto time = times.begin(); Outcome & outcome : outcomes) {
    if (std::isfinite(outcome.time_us)) outcome.time_us = *time++;
  }
  return outcomes;
}

}  // namespace kiln::tuning

namespace kiln {
namespace tuning {
namespace {

constexpr int most_candidates = 64;
constexpr std::chrono::seconds longest_budget{10};

class Tuner {
 public:
  Tuner(const Session& session, List<Graph> graphs, const WarmOptions& options, const TuneOptions& tuning,
        const Timer& timer)
      : session_(session),
        state_(SessionAccess::state(session)),
        warming_(state_, graphs, options),
        tuning_(tuning),
        timer_(timer) {}

  WarmResult run() {
    std::vector<Candidates> buckets = list_candidates(state_, warming_.targets(), tuning_.candidates);
    build_candidates(buckets);
    for (std::size_t index = 0; index < buckets.size(); ++index) {
      if (!buckets[index].untimed.empty()) measure(buckets[index]);
      warming_.warm(index, {.stored = true, .reconsidered = true});
    }
    // The winners' kernels stay, since their buckets' plans use them.
    if (!temporary_.empty()) state_.store.remove({.keys = temporary_});
    return warming_.finish();
  }

 private:
  // Each is stored as a plan forced by name, so that buckets, and ranks that tune at once, share its compile.
  void build_candidates(const std::vector<Candidates>& buckets) {
    std::vector<std::pair<const Candidates*, std::string>> wanted;
    for (const Candidates& bucket : buckets) {
      for (const Timing& candidate : bucket.untimed) wanted.emplace_back(&bucket, candidate.plan);
      if (!bucket.untimed.empty() && !bucket.proven.empty()) wanted.emplace_back(&bucket, bucket.proven);
    }
    if (wanted.empty()) return;
    // The wrong GPU is refused before anything is compiled.
    tuning_device(state_);
    std::mutex mutex;
    warming_.in_parallel(wanted.size(), [&](std::size_t index) {
      const auto& [bucket, name] = wanted[index];
      try {
        const auto forced = std::make_shared<const Request>(bucket->request->graph(), name);
        const Resolution found = resolve(state_, forced, bucket->symbols, {.stored = true});
        const std::lock_guard lock(mutex);
        warming_.result.compiled += found.compiled;
        if (found.built) temporary_.push_back(found.record->key);
      } catch (const FunctionError&) {
        throw;
      } catch (const Error& error) {
        // Its benchmark meets the same error, and reports it.
        if (error.code() != ErrorCode::compiler) throw;
      }
    });
  }

  void keep(const Candidates& bucket, Timing timing, const Outcome& outcome) {
    timing.time_us = outcome.time_us;
    if (std::isfinite(outcome.time_us)) {
      state_.log(LogLevel::info, "{}: {} takes {:.2f} us", bucket.subject(), timing.plan, outcome.time_us);
      ++warming_.result.timed;
    } else {
      state_.log(LogLevel::warning, "{}: {} is ruled out: {}", bucket.subject(), timing.plan, outcome.fault);
    }
    if (const auto trouble = state_.store.put_timing(timing))
      fail(ErrorCode::storage, "{}: a timing was not stored: {}", bucket.subject(), *trouble);
  }

  // Leaves only the candidates that may run in this process.
  void check_unproven(Candidates& bucket, List<Dim> dims) {
    const Graph& graph = bucket.request->graph();
    Checker checker(state_.store.folder(), tuning_device(state_), graph, dims);
    std::erase_if(bucket.untimed, [&](const Timing& candidate) {
      if (!PlanSpec::parse(candidate.plan).is_unproven()) return false;
      // One that does not even load is ruled out with the others.
      if (fault_of(session_.plan(graph, {candidate.plan}), dims)) return false;
      try {
        const std::optional<std::string> fault = checker.fault_of(candidate.plan);
        if (fault) keep(bucket, candidate, {HUGE_VAL, *fault});
        return fault.has_value();
      } catch (const Error& error) {
        if (error.code() == ErrorCode::storage) throw;
        state_.log(LogLevel::warning, "{}: {} could not be checked, and so is not timed: {}",
                   bucket.subject(), candidate.plan, error.what());
        return true;
      }
    });
  }

  void measure(Candidates& bucket) {
    // Of the ranks that come here together, one times the bucket, and the others find its timings.
    const Timing& first = bucket.untimed.front();
    const CompileLock lock = state_.store.lock(hash_fields({"tuning", first.problem.hex(), first.sizes}));
    bucket.drop_timed(state_.store);

    const RelaxedCapture relaxed(state_.machine().driver());
    const ContextScope scope(state_.machine(), tuning_device(state_));
    const Graph& graph = bucket.request->graph();
    Benchmark benchmark{.budget_ms = static_cast<double>(tuning_.budget.count())};
    for (const std::string& symbol : bucket.request->def().symbols)
      benchmark.dims.push_back({symbol, bucket.symbols[benchmark.dims.size()]});
    if (!bucket.proven.empty()) benchmark.proven = session_.plan(graph, {bucket.proven});
    try {
      check_unproven(bucket, benchmark.dims);
      std::vector<Timing> loaded;
      for (const Timing& candidate : bucket.untimed) {
        const Plan plan = session_.plan(graph, {candidate.plan});
        if (const auto fault = fault_of(plan, benchmark.dims)) {
          keep(bucket, candidate, {HUGE_VAL, *fault});
          continue;
        }
        benchmark.plans.push_back(plan);
        loaded.push_back(candidate);
      }
      if (loaded.empty()) return;
      const std::vector<Outcome> outcomes = timer_(benchmark);
      for (std::size_t index = 0; index < loaded.size(); ++index)
        keep(bucket, loaded[index], outcomes[index]);
    } catch (const OutOfDeviceMemory& error) {
      bucket.skip(state_.log, error);
    } catch (const Error& error) {
      // The graph does not allow these sizes together.
      if (error.code() != ErrorCode::invalid_argument) throw;
      bucket.skip(state_.log, error);
    }
  }

  // Why it does not compile or load.
  static std::optional<std::string> fault_of(const Plan& plan, List<Dim> dims) {
    try {
      plan.prepare(dims);
      return std::nullopt;
    } catch (const KernelRefused& error) {
      return error.what();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::compiler || !blames_plan(error)) throw;
      return error.what();
    }
  }

  const Session& session_;
  SessionState& state_;
  Warming warming_;
  const TuneOptions& tuning_;
  const Timer& timer_;
  std::vector<Key> temporary_;  // the forced plans that this run has added to the cache
};

}  // namespace

WarmResult tune(const Session& session, List<Graph> graphs, const WarmOptions& options,
                const TuneOptions& tuning, const Timer& timer) {
  if (tuning.candidates < 1 || tuning.candidates > most_candidates) {
    fail(ErrorCode::invalid_argument, "the number of candidates is {}, but must be from 1 to {}",
         tuning.candidates, most_candidates);
  }
  if (tuning.budget.count() < 1 || tuning.budget > longest_budget) {
    fail(ErrorCode::invalid_argument, "the budget is {} ms, but must be from 1 ms to {} s",
         tuning.budget.count(), longest_budget.count());
  }
  return Tuner(session, graphs, options, tuning, timer).run();
}

}  // namespace tuning

WarmResult Session::tune(List<Graph> graphs, const WarmOptions& options, const TuneOptions& tuning) const {
  return tuning::tune(*this, graphs, options, tuning, tuning::benchmark_on_gpu);
}

}  // namespace kiln
