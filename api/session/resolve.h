// Finds the plan for one bucket: in memory, then in the store, and otherwise by building it.
#pragma once

#include <memory>
#include <optional>

#include "api/session/request.h"
#include "api/session/session_state.h"

namespace kiln {

struct Need {
  // The plan must load on this device.
  std::optional<int> device = {};
  // The store must hold this very plan afterwards; otherwise it throws Error (storage).
  bool stored = false;
  // A cached plan will do only if it is still the first choice. Otherwise that one replaces it.
  bool reconsidered = false;
};

struct Resolution {
  // What the record answers, and must be bound by: the request itself, or its form without constants.
  std::shared_ptr<const Request> request;
  std::shared_ptr<const PlanRecord> record;
  bool built = false;
  int compiled = 0;  // kernels
};

Resolution resolve(SessionState& session, const std::shared_ptr<const Request>& request, Values symbols,
                   const Need& need);

// The plan that this pin names, whether or not the pin is stored. Throws Error if it does not build.
Resolution resolve_as(const ParsedPin& pin, SessionState& session,
                      const std::shared_ptr<const Request>& request, Values symbols, const Need& need);

}  // namespace kiln
