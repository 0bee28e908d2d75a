// Finds the plan for one bucket: in memory, then in the store, and otherwise by ranking and building it.
#include "api/session/resolve.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <cstdlib>

#include "api/session/assembler.h"
#include "heuristics/timings.h"
#include "jit/compile/toolchain.h"
#include "jit/engines/emit.h"
#include "jit/launch/executable.h"
#include "jit/support/fail.h"
#include "kernel_src/embedded.h"

namespace kiln {
namespace {

// The plan that a stored timing names. Each of these makes a timing useless, and none of them fails the job:
// an engine or a knob that is gone, no NVRTC to say which kernels are meant, and a vendor's library that is
// missing or of another version.
std::optional<PlanSpec> timed_plan(const Timing& timing, SessionState& session, const Partition& parts,
                                   const GpuProfile& gpu, Mode mode, const Ranking& ranking) {
  try {
    PlanSpec plan = resolve_plan(parts, gpu, timing.plan);
    const bool competes = plan.calls_vendor() ? mode == Mode::best
                                              : llvm::is_contained(ranking.plans, plan) ||
                                                    llvm::is_contained(ranking.unproven, plan);
    if (!competes) return std::nullopt;
    if (plan.calls_vendor()) check_libraries(session, emit_plan(parts, gpu, plan).variant);
    if (timing.candidate == candidate_key(parts, gpu, plan)) return plan;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

PlanSpec pinned_choice(const Pin& pin, const Partition& parts, std::span<const SizeRange> sizes,
                       const GpuProfile& gpu, Mode mode) {
  PlanSpec plan = resolve_plan(parts, gpu, pin.plan);
  check_invariance(parts, gpu, mode, plan);
  check_cap(parts, gpu, sizes, plan);
  return plan;
}

Ranking rank_with_timings(SessionState& session, const Request& request, const Partition& parts,
                          BucketId bucket, const GpuProfile& gpu, Mode mode) {
  Ranking ranking = rank_plans(parts, gpu, request.ranges(bucket), mode);
  const std::string bounds = request.bounds(bucket);
  std::vector<Measured> timings;
  for (const Timing& timing : session.store.find_timings(request.problem_key())) {
    if (!timing.lies_in(gpu.name, bounds)) continue;
    if (auto plan = timed_plan(timing, session, parts, gpu, mode, ranking))
      timings.push_back({std::move(*plan), timing.sizes, timing.time_us});
  }
  if (timings.size() > 1)
    std::erase_if(ranking.refusals, [](auto& refusal) { return refusal.engine == own_kernels; });
  const bool was_served = !ranking.plans.empty();
  ranking.plans = order_by_timings(std::move(ranking.plans), timings);
  if (was_served && ranking.plans.empty())
    ranking.refusals.push_back({"the tuner", "every plan failed to build or gave wrong results"});
  for (const PlanSpec& plan : ranking.plans) {
    for (const Choice& choice : plan.choices) {
      if (choice.engine().vendor != nullptr || choice.engine().is_unproven)
        std::erase_if(ranking.refusals,
                      [&](auto& refusal) { return refusal.engine == choice.engine().name; });
    }
  }
  return ranking;
}

Key candidate_key(const Partition& parts, const GpuProfile& gpu, const PlanSpec& plan) {
  EmittedPlan emitted = emit_plan(parts, gpu, plan);
  PlanRecord record{.variant = std::move(emitted.variant)};
  for (const KernelSource& source : emitted.sources) record.kernels.push_back({.key = kernel_key(source)});
  return candidate_key(record);
}

namespace {

// When this many fail, the cause is not in their knobs.
constexpr std::size_t max_candidates = 3;

// Warming loads nothing, so it must foresee that the driver will refuse the cubins of a later CUDA.
bool is_too_new_for_driver(const PlanRecord& record) {
  const int driver_major = installed_driver_version() / 1000;
  const auto is_too_new = [&](const Kernel& kernel) {
    return std::atoi(kernel.compiler.c_str() + kernel.compiler.find(' ') + 1) > driver_major;
  };
  return driver_major > 0 && std::any_of(record.kernels.begin(), record.kernels.end(), is_too_new) &&
         system_nvrtc().version.first <= driver_major;
}

// The search for one plan key.
class Search {
 public:
  Search(SessionState& session, std::shared_ptr<const Request> request, Values symbols, const Need& need,
         const ParsedPin* pin, Mode mode)
      : session_(session),
        request_(std::move(request)),
        need_(need),
        pin_(pin),
        mode_(mode),
        gpu_(session.gpu(need.device.value_or(current_device))),
        bucket_(request_->bucket(symbols)),
        key_(pin == nullptr
                 ? request_->plan_key(bucket_, gpu_, mode)
                 : hash_fields({request_->plan_key(bucket_, gpu_, Mode::own).hex(), pin->key.hex()})),
        subject_(request_->subject(bucket_)),
        assembler_(session, request_->problem(), subject_, need.device) {}

  bool is_ranked() const { return pin_ == nullptr && request_->forced_name().empty(); }

  // Whether the ranking's first choice calls a library that is missing.
  bool lacks_library() {
    if (!session_.may_compile || !need_.device || !is_ranked() || mode_ != Mode::best || gpu_.is_measured())
      return false;
    const std::vector<Choice> choices = candidates().front().choices;
    return std::any_of(choices.begin(), choices.end(),
                       [&](const Choice& one) { return is_missing(one.engine().vendor); });
  }

  // Unless the plan is reconsidered, it calls no engine, no ranking rule and no compiler.
  std::optional<Resolution> find(bool allows_vendors = true) {
    const auto is_usable = [&](const PlanRecord& found) {
      const auto is_barred = [&](const Step& step) {
        return step.vendor != nullptr && is_ranked() && (!allows_vendors || is_missing(step.vendor));
      };
      return std::none_of(found.variant.steps.begin(), found.variant.steps.end(), is_barred) &&
             assembler_.is_usable(found);
    };
    auto record = need_.stored ? nullptr : session_.recent.find_plan(key_);
    if (record == nullptr || !is_usable(*record)) {
      auto stored = session_.store.find_plan(key_);
      if (!stored || !is_usable(*stored)) return std::nullopt;
      if (need_.stored && is_too_new_for_driver(*stored)) return std::nullopt;
      if (need_.reconsidered && stored->variant.name != candidates().front().name()) return std::nullopt;
      record = std::make_shared<PlanRecord>(std::move(*stored));
      if (need_.stored) require_stored(session_.store.share(*record));
    }
    session_.recent.put(record);
    ++session_.hits;
    session_.log(LogLevel::debug, "{}: found {}", subject_, record->variant.name);
    return Resolution{request_, record, false, assembler_.compiled()};
  }

  Resolution build() {
    // A pin that no longer builds must not pass for a miss where compiling is forbidden.
    if (pin_ != nullptr && !session_.may_compile) candidates();
    require_compiler();
    std::optional<Error> first_failure;
    const std::vector<PlanSpec> plans = candidates();
    for (const PlanSpec& plan : plans) {
      try {
        return build(plan);
      } catch (const Error& error) {
        if (!blames_plan(error)) throw;
        if (!first_failure) first_failure = error;
        if (&plan != &plans.back()) {
          session_.log(LogLevel::warning, "{}: trying the plan after {}: {}", subject_, plan.name(),
                       std::string_view(llvm::StringRef(error.what()).split('\n').first));
        }
      }
    }
    const std::string message = fmt::format("{}: {}", subject_, first_failure->what());
    // Its type tells a pin or the tuner that the GPU is sound.
    if (first_failure->code() == ErrorCode::device) throw KernelRefused(message);
    throw Error(first_failure->code(), message);
  }

 private:
  bool is_missing(const Vendor* vendor) const {
    try {
      if (vendor != nullptr && need_.device) session_.machine().library(*vendor);
      return false;
    } catch (const KernelRefused& error) {
      session_.log(LogLevel::info, "{}: Kiln's own kernels serve: {}", subject_, error.what());
      return true;
    }
  }

  void require_compiler() const {
    const std::optional<Error>& fault = assembler_.cached_fault();
    const std::string miss =
        fault ? fmt::format("the cached plan is unusable: {}", fault->what())
              : fmt::format("the cache in {} has no plan for {}", session_.store.folder(), gpu_.name);
    if (!session_.may_compile) {
      fail(ErrorCode::not_cached,
           "{}: {}, and compiling is forbidden (KILN_COMPILE=never); build it with `kiln warm`", subject_,
           miss);
    }
    try {
      compiler_version();
    } catch (const Error& error) {
      fail(error.code(), "{}: {}, and {}", subject_, miss, error.what());
    }
  }

  // A hit never partitions.
  const Partition& parts() {
    if (!parts_) parts_ = partition(request_->problem());
    return *parts_;
  }

  std::vector<PlanSpec> candidates() {
    if (pin_ != nullptr)
      return {pinned_choice(pin_->pin, parts(), request_->ranges(bucket_), gpu_, session_.mode)};
    if (const std::string& name = request_->forced_name(); !name.empty()) {
      const PlanSpec forced = resolve_plan(parts(), gpu_, name);
      check_invariance(parts(), gpu_, session_.mode, forced);
      return {forced};
    }
    Ranking ranking = rank_with_timings(session_, *request_, parts(), bucket_, gpu_, mode_);
    if (ranking.plans.empty()) {
      fail(ErrorCode::unsupported, "{}: no engine serves this graph on {} ({})", subject_, gpu_.name,
           ranking.joined_refusals());
    }
    ranking.plans.resize(std::min(ranking.plans.size(), max_candidates));
    return ranking.plans;
  }

  Resolution build(const PlanSpec& plan) {
    EmittedPlan emitted = emit_plan(parts(), gpu_, plan);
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

    // Held until the commit. Whoever held it before may have built this very plan.
    const Assembler::Claim claim = assembler_.claim_kernels(record);
    if (auto found = find()) return *found;
    assembler_.compile_kernels(emitted.sources, record);
    return commit(std::make_shared<PlanRecord>(std::move(record)));
  }

  void require_stored(const std::optional<std::string>& trouble) const {
    if (trouble && need_.stored)
      fail(ErrorCode::storage, "{}: the plan was not stored: {}", subject_, *trouble);
  }

  Resolution commit(const std::shared_ptr<const PlanRecord>& record) {
    session_.recent.put(record);
    ++session_.misses;
    require_stored(session_.store.put_plan(*record));
    return {request_, record, true, assembler_.compiled()};
  }

  SessionState& session_;
  const std::shared_ptr<const Request> request_;
  const Need need_;
  const ParsedPin* const pin_;
  const Mode mode_;
  const GpuProfile& gpu_;
  const BucketId bucket_;
  const Key key_;
  const std::string subject_;
  Assembler assembler_;
  std::optional<Partition> parts_;
};

Resolution find_or_build(SessionState& session, const std::shared_ptr<const Request>& request, Values symbols,
                         const Need& need, const ParsedPin* pin) {
  const Mode mode = need.without_vendors ? Mode::own : session.mode;
  Search exact(session, request, symbols, need, pin, mode);
  if (auto found = exact.find()) return *found;
  if (need.stored) return exact.build();

  // `constant` only permits early loads, so a plan that makes none is as right. And the modes own and best
  // can use each other's plans of Kiln's kernels.
  for (const auto& form : {request, request->without_constants()}) {
    if (form == nullptr) continue;
    if (form != request) {
      if (auto found = Search(session, form, symbols, need, pin, mode).find()) return *found;
    }
    if (mode == Mode::fallback || !exact.is_ranked()) continue;
    Search other(session, form, symbols, need, pin, mode == Mode::own ? Mode::best : Mode::own);
    if (auto found = other.find(/*allows_vendors=*/false)) return *found;
  }
  return exact.lacks_library() ? Search(session, request, symbols, need, pin, Mode::own).build()
                               : exact.build();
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
    if (!blames_plan(error) || error.code() == ErrorCode::not_cached) throw;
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
