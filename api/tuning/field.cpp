// Ranks each bucket's plans, adds cuBLASLt's, and drops those that have been timed.
#include "api/tuning/field.h"

#include <algorithm>
#include <cmath>

#include "api/session/choice.h"
#include "api/tuning/sizes.h"
#include "api/tuning/vendor_plans.h"
#include "jit/launch/device_handles.h"
#include "jit/support/fail.h"

namespace kiln::tuning {
namespace {

// Returns false, with a warning, if the library is missing.
bool add_library_plans(SessionState& session, const Field& field, std::vector<std::string>& names) {
  const RelaxedCapture relaxed(session.machine().driver());
  const ContextScope scope(session.machine(), tuning_device(session));
  try {
    for (std::string& name :
         vendor_plans(session.machine(), *field.request, field.symbols, session.gpu(), names.front())) {
      if (std::count(names.begin(), names.end(), name) == 0) names.push_back(std::move(name));
    }
    return true;
  } catch (const KernelRefused& error) {
    session.log(LogLevel::warning, "only Kiln's own kernels are tuned: {}", error.what());
    return false;
  }
}

// None for a bucket that is empty or pinned.
std::vector<std::string> own_plans(SessionState& session, const Target& target, std::size_t most) {
  const Request& request = *target.request;
  const auto is_empty = [&](const Request::Bucketed& axis) { return target.symbols[axis.symbol] == 0; };
  if (std::any_of(request.bucketed().begin(), request.bucketed().end(), is_empty)) return {};
  if (session.pins.find(request, target.symbols, session.gpu()) != nullptr) return {};
  std::vector<std::string> names = rank_plans(request.problem(), session.gpu(),
                                              request.ranges(request.bucket(target.symbols)), session.mode)
                                       .plans;
  names.resize(std::min(names.size(), most));
  return names;
}

}  // namespace

void Field::strike_timed(Store& store) {
  for (const Timing& stored : store.timings(request->problem_key())) {
    const bool was_wanted =
        std::erase_if(untimed, [&](const Timing& wanted) { return wanted.repeats(stored); }) != 0;
    if (was_wanted && proven.empty() && std::isfinite(stored.time_us)) proven = stored.plan;
  }
}

void Field::pass_over(const Logger& log, const Error& error) const {
  log(LogLevel::warning, "{} is not tuned: {}", subject(), error.what());
}

std::vector<Field> list_fields(SessionState& session, const std::vector<Target>& targets, int candidates) {
  std::vector<Field> fields;
  bool with_library = session.mode == Mode::best;
  for (const Target& target : targets) {
    const Request& request = *target.request;
    Field& field = fields.emplace_back(Field{target.request, target.symbols});
    std::vector<std::string> names = own_plans(session, target, candidates);
    if (names.size() < (with_library ? 1 : 2)) continue;
    try {
      field.symbols = sizes_to_tune(target);
    } catch (const Error& error) {
      field.pass_over(session.log, error);
      continue;
    }
    if (with_library) with_library = add_library_plans(session, field, names);
    if (names.size() < 2) continue;
    for (const std::string& name : names) {
      field.untimed.push_back({request.problem_key(), candidate_key(request.problem(), session.gpu(), name),
                               name, request.concrete_sizes(field.symbols), session.gpu().name});
    }
    field.strike_timed(session.store);
  }
  return fields;
}

int tuning_device(SessionState& session) {
  const int device = session.machine().ordinal(current_device);
  const std::string present = session.machine().profile(device).name;
  if (present == session.gpu().name) return device;
  fail(ErrorCode::unsupported, "plans for {} cannot be tuned on device {}, which is {}", session.gpu().name,
       device, present);
}

}  // namespace kiln::tuning
