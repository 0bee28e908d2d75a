// The candidates that the tuner times for each bucket, and the sizes that it times them at.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>
#include "api/session/request.h"
#include "api/session/session.h"
#include "api/session/warm.h"
#include "jit/engines/emit.h"
#include "jit/launch/machine.h"

namespace kiln::tuning {

// A value for every symbol: those that were asked for, packed strides, and a pool that has a page for every
// entry of its table. Throws Error (invalid_argument) for any other symbol that has no value.
std::vector<std::int64_t> sizes_to_tune(const Target& target);

// `own` with each fusion group that a library covers handed to it: the nth plan takes the nth algorithm that
// it suggests for these sizes. Opens a library only if it covers one. A missing library suggests nothing.
std::vector<PlanSpec> vendor_plans(Machine& machine, const Request& request, Values symbols,
                                   const GpuProfile& gpu, const PlanSpec& own);

// The candidates of one bucket.
struct Candidates {
  std::shared_ptr<const Request> request;
  std::vector<std::int64_t> symbols = {};
  std::vector<Timing> untimed = {};
  std::string proven = {};  // a candidate that has a time, if any has

  std::string subject() const { return request->subject(request->bucket(symbols)); }
  // Drops the candidates that the store has a timing of.
  void drop_timed(Store& store);
  // Warns that it is not tuned.
  void skip(const Logger& log, const Error& error) const;
};

// One for each target, from the ranking's first `candidates` plans, as many unproven ones and, in the mode
// best, the vendors'. A bucket that is empty, is pinned or has no choice gets none to time.
std::vector<Candidates> list_candidates(SessionState& session, const std::vector<Target>& targets,
                                        int candidates);

// The thread's device. Throws Error (unsupported) unless it is the kind of GPU that the plans are for.
int tuning_device(SessionState& session);

}  // namespace kiln::tuning
