// Checks a plan's tables, and finds, compiles and loads its kernels.
#include "api/session/assembler.h"

#include <chrono>
#include <future>

#include "jit/compile/functions.h"
#include "jit/launch/tables.h"
#include "jit/support/fail.h"
#include "jit/support/process.h"

namespace kiln {

bool blames_plan(const Error& error) {
  if (dynamic_cast<const FunctionError*>(&error) != nullptr) return false;
  // A busy machine must not leave a slower plan in the cache.
  if (const auto* failure = dynamic_cast<const HelperFailure*>(&error))
    return failure->cause == HelperFailure::Cause::crashed;
  return dynamic_cast<const KernelRefused*>(&error) != nullptr ||
         (error.code() != ErrorCode::device && error.code() != ErrorCode::storage);
}

void check_libraries(const SessionState& session, const Variant& variant) {
  for (const Step& step : variant.steps) {
    if (step.vendor != nullptr) session.machine().library_for(step);
  }
}

void Assembler::check_fit(const Variant& variant) const {
  expect(variant.tensor_count == std::ssize(problem_.tensors) &&
             variant.variable_count == problem_.variable_count,
         "a variant has its problem's tensors and variables");
  if (device_) check_libraries(session_, variant);
}

void Assembler::load(const Variant& variant, int index, const Kernel& kernel) const {
  for (const Step& step : variant.steps) {
    if (device_ && step.vendor == nullptr && step.kernel == index)
      session_.machine().load(kernel, step, *device_);
  }
}

bool Assembler::passes(const std::function<void()>& check) {
  try {
    check();
    return true;
  } catch (const Error& error) {
    if (!blames_plan(error)) throw;
    if (!cached_fault_) {
      cached_fault_ = error;
      session_.log(LogLevel::warning, "{}: the cached plan is unusable: {}", subject_, error.what());
    }
    return false;
  }
}

bool Assembler::is_usable(const PlanRecord& record) {
  return passes([&] {
    check_fit(record.variant);
    for (int index = 0; index < std::ssize(record.kernels); ++index) {
      load(record.variant, index, record.kernels[index]);
    }
  });
}

std::set<Key> Assembler::reuse_kernels(PlanRecord& record) {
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

Assembler::Claim Assembler::claim_kernels(PlanRecord& record) {
  validate(record.variant, record.kernels.size());
  check_fit(record.variant);
  Claim claim;
  // In the order of their keys, so that no two plans wait for each other.
  for (const Key& kernel : reuse_kernels(record)) {
    claim.threads.push_back(session_.compiling.lock(kernel));
    claim.processes.push_back(session_.store.lock(kernel));
  }
  return claim;
}

void Assembler::compile_kernels(const std::vector<KernelSource>& sources, PlanRecord& record) {
  std::set<Key> missing = reuse_kernels(record);
  const auto start = std::chrono::steady_clock::now();
  // Side by side, so that a miss waits only for its slowest kernel. The first needs no thread.
  std::vector<std::pair<int, std::future<Compilation>>> compiles;
  for (int index = 0; index < std::ssize(sources); ++index) {
    if (missing.erase(record.kernels[index].key) == 0) continue;
    session_.log(LogLevel::info, "{}: compiling {} for {}", subject_, sources[index].entry,
                 record.variant.name);
    const std::launch policy =
        compiles.empty() ? std::launch::deferred : std::launch::async | std::launch::deferred;
    compiles.emplace_back(index, std::async(policy, [&source = sources[index]] { return compile(source); }));
  }
  for (auto& [index, compiling] : compiles) {
    const Compilation result = compiling.get();
    const std::chrono::duration<double> duration = std::chrono::steady_clock::now() - start;
    session_.log(LogLevel::info, "{}: compiled kernel {} of plan {} in {:.2f} s", subject_,
                 result.kernel.key.hex(), record.key.hex(), duration.count());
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

}  // namespace kiln
