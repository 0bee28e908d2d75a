// The way of a request, from its key to a committed plan.
#include "api/session/resolve.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "api/session/choice.h"
#include "jit/compile/functions.h"
#include "jit/engines/emit.h"
#include "jit/launch/executable.h"
#include "jit/support/fail.h"
#include "kernel_src/embedded.h"

namespace kiln {
namespace {

// When this many fail, the cause is not in their knobs.
constexpr std::size_t max_candidates = 3;

// Trouble with the GPU, the store or a user's function is no reason to settle for a slower plan.
bool blames_candidate(const Error& error) {
  if (dynamic_cast<const FunctionError*>(&error) != nullptr) return false;
  return dynamic_cast<const KernelRefused*>(&error) != nullptr ||
         (error.code() != ErrorCode::device && error.code() != ErrorCode::storage);
}

// The search for one plan key.
class Search {
 public:
  Search(SessionState& session, std::shared_ptr<const Request> request, Values symbols, const Need& need,
         const ParsedPin* pin)
      : session_(session),
        request_(std::move(request)),
        need_(need),
        pin_(pin),
        gpu_(session.gpu(need.device.value_or(current_device))),
        bucket_(request_->bucket(symbols)),
        key_(pin == nullptr
                 ? request_->plan_key(bucket_, gpu_, session.mode)
                 : hash_fields({request_->plan_key(bucket_, gpu_, Mode::own).hex(), pin->key.hex()})) {}

  // Unless the plan is reconsidered, it calls no engine, no ranking rule and no compiler.
  std::optional<Resolution> find() {
    auto record = need_.stored ? nullptr : session_.recent.find_plan(key_);
    if (record == nullptr || !is_usable(*record)) {
      auto stored = session_.store.find_plan(key_);
      if (!stored || !is_usable(*stored)) return std::nullopt;
      if (need_.reconsidered && stored->variant.name != candidates().front()) return std::nullopt;
      record = std::make_shared<PlanRecord>(std::move(*stored));
      if (need_.stored) require_stored(session_.store.share(*record));
    }
    session_.recent.put(record);
    ++session_.hits;
    session_.log(LogLevel::debug, "{}: found {}", subject(), record->variant.name);
    return Resolution{request_, record, false, compiled_};
  }

  Resolution build() {
    // A pin that no longer builds must not pass for a miss where compiling is forbidden.
    if (pin_ != nullptr && !session_.may_compile) emit_plan(request_->problem(), gpu_, pin_->pin.plan);
    require_compiler();
    std::optional<Error> first_failure;
    const std::vector<std::string> names = candidates();
    for (const std::string& name : names) {
      try {
        return build(name);
      } catch (const Error& error) {
        if (!blames_candidate(error)) throw;
        if (!first_failure) first_failure = error;
        if (&name != &names.back()) {
          session_.log(LogLevel::warning, "{}: trying the plan after {}: {}", subject(), name, error.what());
        }
      }
    }
    const std::string message = fmt::format("{}: {}", subject(), first_failure->what());
    // Its type tells a pin or the tuner that the GPU is sound.
    if (first_failure->code() == ErrorCode::device) throw KernelRefused(message);
    throw Error(first_failure->code(), message);
  }

 private:
  std::string subject() const { return request_->subject(bucket_); }

  void check_tables(const Variant& variant, std::size_t kernel_count) const {
    validate(variant, kernel_count);
    expect(variant.tensor_count == std::ssize(request_->problem().tensors) &&
               variant.variable_count == request_->problem().variable_count,
           "a variant has its problem's tensors and variables");
  }

  void load(const Variant& variant, int index, const Kernel& kernel) const {
    for (const Step& step : variant.steps) {
      if (need_.device && step.kind == StepKind::cubin && step.kernel == index)
        session_.machine().load(kernel, step, *need_.device);
    }
  }

  void check_libraries(const Variant& variant) const {
    for (const Step& step : variant.steps) {
      if (need_.device && step.kind != StepKind::cubin) session_.machine().vendor_for(step);
    }
  }

  // Whether `check` passes for something from the cache. The first fault is kept, and warned of.
  bool passes(const auto& check) {
    try {
      check();
      return true;
    } catch (const Error& error) {
      if (!blames_candidate(error)) throw;
      if (!cached_fault_) {
        cached_fault_ = error;
        session_.log(LogLevel::warning, "{}: the cached plan is unusable: {}", subject(), error.what());
      }
      return false;
    }
  }

  bool is_usable(const PlanRecord& record) {
    return passes([&] {
      check_tables(record.variant, record.kernels.size());
      check_libraries(record.variant);
      for (int index = 0; index < std::ssize(record.kernels); ++index) {
        load(record.variant, index, record.kernels[index]);
      }
    });
  }

  void require_compiler() const {
    const std::string miss =
        cached_fault_ ? fmt::format("the cached plan is unusable: {}", cached_fault_->what())
                      : fmt::format("the cache in {} has no plan for {}", session_.store.folder(), gpu_.name);
    if (!session_.may_compile) {
      fail(ErrorCode::not_cached,
           "{}: {}, and compiling is forbidden (KILN_COMPILE=never); build it with `kiln warm`", subject(),
           miss);
    }
    try {
      compiler_version();
    } catch (const Error& error) {
      fail(error.code(), "{}: {}, and {}", subject(), miss, error.what());
    }
  }

  std::vector<std::string> candidates() const {
    if (const std::string& name = pin_ != nullptr ? pin_->pin.plan : request_->forced_name(); !name.empty()) {
      check_invariance(request_->problem(), gpu_, session_.mode, name);
      if (pin_ != nullptr) check_cap(request_->problem(), gpu_, request_->ranges(bucket_), name);
      return {name};
    }
    Ranking ranking = rank_with_timings(session_, *request_, bucket_, gpu_);
    if (ranking.plans.empty()) {
      fail(
          ErrorCode::unsupported, "{}: no engine serves this graph on {} ({})", subject(), gpu_.name,
          join(ranking.refusals, "; ", [](auto& refusal) { return refusal.engine + ": " + refusal.reason; }));
    }
    ranking.plans.resize(std::min(ranking.plans.size(), max_candidates));
    return ranking.plans;
  }

  // Fills those of the record's kernels that some plan has compiled already, and returns the others' keys.
  std::set<Key> reuse_kernels(PlanRecord& record) {
    std::set<Key> missing;
    for (int index = 0; index < std::ssize(record.kernels); ++index) {
      Kernel& kernel = record.kernels[index];
      if (!kernel.cubin.empty()) continue;
      auto found = session_.recent.find_kernel(kernel.key);
      if (!found) found = session_.store.find_kernel(kernel.key);
      if (found && passes([&] { load(record.variant, index, *found); })) {
        kernel = std::move(*found);
      } else {
        missing.insert(kernel.key);
      }
    }
    return missing;
  }

  void compile_kernels(const std::vector<KernelSource>& sources, PlanRecord& record) {
    for (int index = 0; index < std::ssize(sources); ++index) {
      if (!record.kernels[index].cubin.empty()) continue;
      session_.log(LogLevel::info, "{}: compiling {} for {}", subject(), sources[index].entry,
                   record.variant.name);
      const auto start = std::chrono::steady_clock::now();
      const Compilation result = compile(sources[index]);
      const std::chrono::duration<double> duration = std::chrono::steady_clock::now() - start;
      session_.log(LogLevel::info, "{}: compiled kernel {} of plan {} in {:.2f} s", subject(),
                   result.kernel.key.hex(), key_.hex(), duration.count());
      ++compiled_;
      ++session_.compiles;
      for (const std::string& warning : result.warnings) {
        session_.log(LogLevel::warning, "{}: {}", record.variant.name, warning);
      }
      // Two steps may have the same source.
      for (int user = index; user < std::ssize(sources); ++user) {
        if (record.kernels[user].key != result.kernel.key) continue;
        load(record.variant, user, result.kernel);
        record.kernels[user] = result.kernel;
      }
    }
  }

  Resolution build(const std::string& name) {
    EmittedPlan emitted = emit_plan(request_->problem(), gpu_, name);
    check_tables(emitted.variant, emitted.sources.size());
    check_libraries(emitted.variant);
    PlanRecord record{.key = key_,
                      .problem = request_->problem_key(),
                      .build = std::string(build_digest()),
                      .name = request_->def().name,
                      .graph = request_->graph().to_json(),
                      .sizes = request_->describe(bucket_),
                      .gpu = gpu_.name,
                      .variant = std::move(emitted.variant),
                      .bounds = request_->bounds(bucket_),
                      .pin = pin_ != nullptr ? pin_->key.hex() : ""};
    for (const KernelSource& source : emitted.sources) record.kernels.push_back({.key = kernel_key(source)});

    // Taken in the order of their keys, so that no two plans wait for each other, and held until the commit.
    std::vector<std::shared_ptr<void>> thread_locks;
    std::vector<CompileLock> locks;
    for (const Key& kernel : reuse_kernels(record)) {
      thread_locks.push_back(session_.compiling.lock(kernel));
      locks.push_back(session_.store.lock(kernel));
    }
    if (auto found = find()) return *found;
    reuse_kernels(record);
    compile_kernels(emitted.sources, record);
    return commit(std::make_shared<PlanRecord>(std::move(record)));
  }

  void require_stored(const std::optional<std::string>& trouble) const {
    if (trouble && need_.stored)
      fail(ErrorCode::storage, "{}: the plan was not stored: {}", subject(), *trouble);
  }

  Resolution commit(const std::shared_ptr<const PlanRecord>& record) {
    session_.recent.put(record);
    ++session_.misses;
    require_stored(session_.store.put_plan(*record));
    return {request_, record, true, compiled_};
  }

  SessionState& session_;
  const std::shared_ptr<const Request> request_;
  const Need need_;
  const ParsedPin* const pin_;
  const GpuProfile& gpu_;
  const BucketId bucket_;
  const Key key_;
  std::optional<Error> cached_fault_;
  int compiled_ = 0;
};

Resolution find_or_build(SessionState& session, const std::shared_ptr<const Request>& request, Values symbols,
                         const Need& need, const ParsedPin* pin) {
  Search exact(session, request, symbols, need, pin);
  if (auto found = exact.find()) return *found;
  // `constant` only permits early loads, so a plan that makes none is as right.
  if (const auto plain = need.stored ? nullptr : request->without_constants()) {
    if (auto found = Search(session, plain, symbols, need, pin).find()) return *found;
  }
  return exact.build();
}

}  // namespace

Resolution resolve(SessionState& session, const std::shared_ptr<const Request>& request, Values symbols,
                   const Need& need) {
  if (!need.stored) session.recording.add(*request, symbols);
  if (need.device) check_architecture(session.machine(), session.gpu(*need.device), *need.device);
  const auto pin = session.pins.find(*request, symbols, session.gpu(need.device.value_or(current_device)));
  try {
    if (pin) return resolve_as(*pin, session, request, symbols, need);
  } catch (const Error& error) {
    if (!blames_candidate(error) || error.code() == ErrorCode::not_cached) throw;
    if (!pin->reported.test_and_set()) {
      session.log(LogLevel::warning, "{}: the pin {} no longer builds, so the ranking chooses: {}",
                  request->def().name, pin->key.hex(), error.what());
    }
  }
  return find_or_build(session, request, symbols, need, nullptr);
}

Resolution resolve_as(const ParsedPin& pin, SessionState& session,
                      const std::shared_ptr<const Request>& request, Values symbols, const Need& need) {
  return find_or_build(session, request, symbols, need, &pin);
}

}  // namespace kiln
