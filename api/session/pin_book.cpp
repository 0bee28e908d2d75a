// The cache's pins, read once and matched to requests.
#include "api/session/pin_book.h"

#include <llvm/ADT/StringRef.h>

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

}  // namespace kiln
