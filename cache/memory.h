// The in-memory tier: the plans that a session used last.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cache/format/records.h"

namespace kiln {

// Safe to share between threads. It is bounded, and a Plan does not need it for the buckets that it has used.
class RecentPlans {
 public:
  static constexpr std::size_t capacity = 64;

  std::shared_ptr<const PlanRecord> find_plan(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::find_if(plans_.begin(), plans_.end(), [&](auto& plan) { return plan->key == key; });
    return found == plans_.end() ? nullptr : *found;
  }

  std::optional<Kernel> find_kernel(const Key& key) {
    const std::lock_guard lock(mutex_);
    for (const auto& plan : plans_) {
      for (const Kernel& kernel : plan->kernels) {
        if (kernel.key == key) return kernel;
      }
    }
    return std::nullopt;
  }

  // Replaces any plan with the same key.
  void put(std::shared_ptr<const PlanRecord> plan) {
    const std::lock_guard lock(mutex_);
    std::erase_if(plans_, [&](auto& other) { return other->key == plan->key; });
    if (plans_.size() == capacity) plans_.pop_back();
    plans_.insert(plans_.begin(), std::move(plan));
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    plans_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<const PlanRecord>> plans_;  // the latest first
};

}  // namespace kiln
