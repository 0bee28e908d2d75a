// Making, listing and removing pins.
#include <set>

#include "api/session/assembler.h"
#include "api/session/resolve.h"
#include "api/session/targets.h"
#include "heuristics/rank.h"
#include "jit/engines/emit.h"

namespace kiln {
namespace {

// The other pins of this problem on this GPU at these sizes.
std::vector<Key> replaced_by(const std::vector<Pin>& added, const Request& request,
                             const std::vector<Pin>& stored) {
  std::set<Key> keys;
  std::set<std::string> sizes;
  for (const Pin& pin : added) {
    keys.insert(pin.key());
    sizes.insert(pin.sizes);
  }
  std::vector<Key> replaced;
  for (const Pin& pin : stored) {
    if (pin.gpu != added.front().gpu || !sizes.contains(pin.sizes) || keys.contains(pin.key())) continue;
    try {
      if (pinned_problem(ParsedPin(pin).request) == pinned_problem(request)) replaced.push_back(pin.key());
    } catch (const Error&) {
      // A graph that is not valid is not this one.
    }
  }
  return replaced;
}

PinInfo describe(const Pin& pin, const SessionState& session) {
  PinInfo info{.key = pin.key().hex(), .plan = pin.plan, .gpu = pin.gpu, .sizes = pin.sizes};
  try {
    const ParsedPin parsed(pin);
    info.name = parsed.request.def().name;
    // Only the GPU itself can give a profile that has no name here.
    for (const GpuProfile& gpu : known_gpus()) {
      if (gpu.name != pin.gpu) continue;
      check_invariance(parsed.request.problem(), gpu, session.mode, pin.plan);
      check_libraries(session, emit_plan(parsed.request.problem(), gpu, pin.plan).variant);
    }
  } catch (const Error& error) {
    // A machine that has no GPU cannot say which library the plan will meet.
    if (blames_plan(error)) info.fault = error.what();
  }
  return info;
}

}  // namespace

std::vector<PinInfo> Session::pin(const Graph& graph, std::string_view plan) const {
  const std::vector<Target> targets = list_targets({graph}, {});
  const std::shared_ptr<const Request> request = targets.front().request;
  const GpuProfile& gpu = state_->gpu();
  Graph bare = graph;
  GraphAccess::def(bare).dims.clear();
  // In full, so that the pin does not follow a change of the knobs' defaults.
  Pin pin{.graph = bare.to_json(),
          .gpu = gpu.name,
          .plan = emit_plan(request->problem(), gpu, plan).variant.name,
          .made = since_1970<std::chrono::microseconds>()};
  const std::vector<Pin> stored = state_->store.pins();
  // It must win even over a pin from a machine whose clock is ahead.
  if (!stored.empty()) pin.made = std::max(pin.made, stored.front().made + 1);

  std::vector<Pin> added;
  std::vector<PinInfo> infos;
  for (const Target& target : targets) {
    pin.sizes = request->describe(request->bucket(target.symbols));
    resolve_as(ParsedPin(pin), *state_, request, target.symbols, {.stored = true});
    added.push_back(pin);
    infos.push_back(describe(pin, *state_));
  }
  state_->store.change_pins(added, replaced_by(added, *request, stored));
  state_->pins.forget();
  return infos;
}

std::vector<PinInfo> Session::pins() const {
  std::vector<PinInfo> infos;
  for (const Pin& pin : state_->store.pins()) infos.push_back(describe(pin, *state_));
  return infos;
}

std::int64_t Session::unpin(const std::vector<std::string>& keys) const {
  std::vector<Key> whole;
  whole.reserve(keys.size());
  for (const std::string& prefix : keys) whole.push_back(state_->store.resolve_pin(prefix));
  const std::int64_t removed = state_->store.change_pins({}, whole);
  state_->pins.forget();
  return removed;
}

}  // namespace kiln
