// A short list of plans, in order of use.
#include "cache/memory.h"

#include <algorithm>

namespace kiln {

std::shared_ptr<const PlanRecord> RecentPlans::find_plan(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(plans_.begin(), plans_.end(), [&](auto& plan) { return plan->key == key; });
  return found == plans_.end() ? nullptr : *found;
}

std::optional<Kernel> RecentPlans::find_kernel(const Key& key) {
  const std::lock_guard lock(mutex_);
  for (const auto& plan : plans_) {
    for (const Kernel& kernel : plan->kernels) {
      if (kernel.key == key) return kernel;
    }
  }
  return std::nullopt;
}

void RecentPlans::put(std::shared_ptr<const PlanRecord> plan) {
  const std::lock_guard lock(mutex_);
  std::erase_if(plans_, [&](auto& other) { return other->key == plan->key; });
  if (plans_.size() == capacity) plans_.pop_back();
  plans_.insert(plans_.begin(), std::move(plan));
}

void RecentPlans::clear() {
  const std::lock_guard lock(mutex_);
  plans_.clear();
}

}  // namespace kiln
