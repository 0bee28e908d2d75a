// Pins: making, listing and removing them, and matching them to requests.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include "api/session/request.h"
#include "cache/store.h"

namespace kiln {

// A pin, with its graph as this build of Kiln understands it.
struct ParsedPin {
  // Throws Error if the graph is no longer valid.
  explicit ParsedPin(Pin stored);

  // Whether its ranges hold the sizes that this bucket of its problem is planned for.
  bool covers(const Request& asked, BucketId bucket) const;

  const Pin pin;
  const Key key;
  const Request request;
  mutable std::atomic_flag reported;  // that it no longer builds
};

// Safe to share between threads.
class PinBook {
 public:
  PinBook(Store& store, Logger log) : store_(store), log_(std::move(log)) {}

  // The newest pin that applies, or null. Whether inputs are `constant` makes no difference.
  std::shared_ptr<const ParsedPin> find(const Request& request, Values symbols, const GpuProfile& gpu);
  // The next find() reads the store again.
  void forget();

 private:
  using ByProblem = std::map<Key, std::vector<std::shared_ptr<const ParsedPin>>>;
  std::shared_ptr<const ByProblem> load();

  Store& store_;
  const Logger log_;
  std::mutex mutex_;
  std::shared_ptr<const ByProblem> pins_;
  int edition_ = 0;  // counts calls of forget()
};

// The problem that pins are filed under.
Key pinned_problem(const Request& request);

}  // namespace kiln
