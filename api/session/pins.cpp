// Pins: making, listing and removing them, and matching them to requests.
#include "api/session/pins.h"
#include <llvm/ADT/StringRef.h>
#include <set>
#include "api/session/assembler.h"
#include "api/session/resolve.h"
#include "api/session/warm.h"
#include "heuristics/rank.h"
#include "jit/engines/emit.h"

namespace kiln {

Key pinned_problem(const Request& request) {
  const auto plain = request.without_constants();
  return plain ? plain->problem_key() : request.problem_key();
}

ParsedPin::ParsedPin(Pin stored)
    : pin(std::move(stored)), key(pin.key()), request(Graph::from_json(pin.graph, "its graph"), "") {}

bool ParsedPin::covers(const Request& asked, BucketId bucket) const {
  const std::vector<SizeRange> ranges = asked.ranges(bucket);
  for (const llvm::StringRef item : items_of(pin.sizes)) {
    const auto [symbol, range] = item.split('=');
    for (const Request::Bucketed& axis : request.bucketed()) {
      if (symbol == request.size_name(axis.size) && !in_range(range, ranges[axis.size].typical)) return false;
    }
  }
  return true;
}

std::shared_ptr<const ParsedPin> PinBook::find(const Request& request, Values symbols,
                                               const GpuProfile& gpu) {
  if (!request.forced_name().empty()) return nullptr;
  const auto pins = load();
  const auto found = pins->empty() ? pins->end() : pins->find(pinned_problem(request));
  if (found == pins->end()) return nullptr;
  for (const auto& parsed : found->second) {
    if (parsed->pin.gpu == gpu.name && parsed->covers(request, request.bucket(symbols))) return parsed;
  }
  return nullptr;
}

void PinBook::forget() {
  const std::lock_guard lock(mutex_);
  pins_ = nullptr;
  ++edition_;
}

// The lock is never held while the store waits or the host's log runs.
std::shared_ptr<const PinBook::ByProblem> PinBook::load() {
  std::unique_lock lock(mutex_);
  if (pins_) return pins_;
  const int edition = edition_;
  lock.unlock();
  auto pins = std::make_shared<ByProblem>();
  for (const Pin& pin : store_.pins()) {
    try {
      const auto parsed = std::make_shared<const ParsedPin>(pin);
      (*pins)[pinned_problem(parsed->request)].push_back(parsed);
    } catch (const Error& error) {
      log_(LogLevel::warning, "the pin {} cannot be used: {}", pin.key().hex(), error.what());
    }
  }
  lock.lock();
  if (!pins_ && edition == edition_) pins_ = pins;
  return pins_ ? pins_ : pins;
}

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
      const Partition parts = partition(parsed.request.problem());
      const PlanSpec plan = resolve_plan(parts, gpu, pin.plan);
      check_invariance(parts, gpu, session.mode, plan);
      check_libraries(session, emit_plan(parts, gpu, plan).variant);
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
