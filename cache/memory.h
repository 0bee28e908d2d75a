// The plans that a session used last.
#pragma once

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

  std::shared_ptr<const PlanRecord> find_plan(const Key& key);
  std::optional<Kernel> find_kernel(const Key& key);
  // Replaces any plan with the same key.
  void put(std::shared_ptr<const PlanRecord> plan);
  void clear();

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<const PlanRecord>> plans_;  // the latest first
};

}  // namespace kiln
