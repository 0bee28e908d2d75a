// Divides the values of a problem's sizes into buckets, each of which gets a plan of its own.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jit/graph/problem.h"

namespace kiln {

// Means the same for equal problems in every process of one build.
using BucketId = std::uint64_t;

struct SizeRange {
  std::int64_t least;
  std::int64_t most;
  std::int64_t typical;  // the value that the bucket's plan is chosen for
};

class Buckets {
 public:
  explicit Buckets(const Problem& problem);

  // `variables` starts with the problem's sizes. Allocates nothing.
  BucketId locate(std::span<const std::int64_t> variables) const noexcept;

  // One range for each size of the problem. A size that does not decide speed has one range for all buckets.
  std::vector<SizeRange> ranges(BucketId bucket) const;

  // The greatest value of each bucket of one size, ascending; the last is max_extent.
  std::span<const std::int64_t> bounds(int size) const { return bounds_[size]; }

 private:
  std::vector<std::span<const std::int64_t>> bounds_;
};

}  // namespace kiln
