// Chooses the candidates that the tuner times for each bucket.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "api/session/session_state.h"
#include "api/session/targets.h"

namespace kiln::tuning {

// The candidates of one bucket.
struct Field {
  std::shared_ptr<const Request> request;
  std::vector<std::int64_t> symbols = {};
  std::vector<Timing> untimed = {};
  std::string proven = {};  // a candidate that has a time, if any has

  std::string subject() const { return request->subject(request->bucket(symbols)); }
  // Drops the candidates that the store has a timing of.
  void strike_timed(Store& store);
  // Warns that it is not tuned.
  void pass_over(const Logger& log, const Error& error) const;
};

// One for each target, from the ranking's first `candidates` plans and, in the mode best, cuBLASLt's. A
// bucket that is empty, is pinned or has no choice gets none to time.
std::vector<Field> list_fields(SessionState& session, const std::vector<Target>& targets, int candidates);

// The thread's device. Throws Error (unsupported) unless it is the kind of GPU that the plans are for.
int tuning_device(SessionState& session);

}  // namespace kiln::tuning
