// Makes a plan ready to run: checks its tables, finds or compiles its kernels, and loads them.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/session/session.h"
#include "jit/compile/compiler.h"

namespace kiln {

// Whether another plan might fare better. Trouble with the GPU, the store or a user's function is no reason
// to settle for a slower one.
bool blames_plan(const Error& error);

// Throws KernelRefused unless each library that it calls is here. Only such a call starts the driver.
void check_libraries(const SessionState& session, const Variant& variant);

// Serves the search for one plan.
class Assembler {
 public:
  // `subject` opens its messages. Without a device, it loads nothing.
  Assembler(SessionState& session, const Problem& problem, std::string subject, std::optional<int> device)
      : session_(session), problem_(problem), subject_(std::move(subject)), device_(device) {}

  // For a plan from the cache, whose tables have passed validate().
  bool is_usable(const PlanRecord& record);

  // Keeps other threads and processes from compiling some kernels, for as long as it lives.
  struct Claim {
    std::vector<std::shared_ptr<void>> threads;
    std::vector<CompileLock> processes;
  };
  // For a new plan, whose kernels have only their keys. Fills those that some plan has compiled already, and
  // claims the others.
  Claim claim_kernels(PlanRecord& record);
  // Fills the rest, from the cache if they arrived while the claim was awaited.
  void compile_kernels(const std::vector<KernelSource>& sources, PlanRecord& record);

  // Why the first thing from the cache that could not be used was refused. It has been warned of.
  const std::optional<Error>& cached_fault() const { return cached_fault_; }
  int compiled() const { return compiled_; }

 private:
  void check_fit(const Variant& variant) const;
  void load(const Variant& variant, int index, const Kernel& kernel) const;
  // Whether `check` passes for something from the cache.
  bool passes(const std::function<void()>& check);
  // Returns the keys of the kernels that are still missing.
  std::set<Key> reuse_kernels(PlanRecord& record);

  SessionState& session_;
  const Problem& problem_;
  const std::string subject_;
  const std::optional<int> device_;
  std::optional<Error> cached_fault_;
  int compiled_ = 0;
};

}  // namespace kiln
