// The buckets that some graphs' values fall in: what warming, tuning and pinning work on.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "api/session/request.h"
#include "kiln/session.h"

namespace kiln {

// One bucket of one problem.
struct Target {
  static constexpr std::int64_t unset = -1;

  std::shared_ptr<const Request> request;
  // The greatest value that was asked for of each symbol, within the bucket; else `unset`.
  std::vector<std::int64_t> symbols;
};

// Each bucket of each problem once, for the options' values or else the graphs'. Throws Error
// (invalid_argument) for values that are wrong or missing.
std::vector<Target> list_targets(List<Graph> graphs, const WarmOptions& options);

}  // namespace kiln
