// Kiln's entry point: makes plans, and looks after the cache that keeps them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kiln/graph.h"
#include "kiln/log.h"
#include "kiln/mode.h"
#include "kiln/plan.h"

namespace kiln {

// "own", "best" or "fallback". Throws Error otherwise.
KILN_API Mode parse_mode(std::string_view name);

// "0.1.0"
KILN_API std::string_view version();

// What is left empty comes from the environment, which is read once, when the session opens.
struct SessionOptions {
  std::string cache_dir = {};              // else KILN_CACHE_DIR, else "kiln" in the user's cache folder
  std::string gpu = {};                    // a name such as "h100"; else the GPU present
  std::optional<Mode> mode = {};           // else KILN_MODE, else Mode::best
  std::optional<bool> compile = {};        // whether a miss may compile; else not if KILN_COMPILE=never
  std::optional<LogLevel> log_level = {};  // else KILN_LOG, else warnings if there is a sink, else nothing
  LogSink log_sink = {};                   // else standard error
};

struct PlanOptions {
  std::string name = {};  // forces this plan, "engine[knob=value,...]", for all sizes
};

struct KernelInfo {
  std::string key;
  std::int64_t bytes = 0;
  int registers = 0;
  int spill_bytes = 0;
  int dynamic_smem = 0;
};

// One cached plan: a graph, for one bucket of sizes, on one kind of GPU.
struct PlanInfo {
  std::string key;
  std::string name;  // the graph's
  std::string plan;  // "engine[knob=value,...]"
  std::string gpu;
  std::string sizes;              // the bucket: "m=65..128"
  std::optional<double> time_us;  // the latest measurement
  bool stale = false;             // made by a build of Kiln with other kernels or rules
  std::vector<KernelInfo> kernels;
  bool pinned = false;
  // Of that measurement, where the sizes alone say how much work there is.
  std::optional<double> tflops = {};
  // How much longer the fastest other plan took at the same sizes: 0.05 is 5%.
  std::optional<double> margin = {};
};

// A fixed choice of plan: for a graph, one bucket of its sizes, and one kind of GPU.
struct PinInfo {
  std::string key;
  std::string name;  // the graph's
  std::string plan;
  std::string gpu;
  std::string sizes;
  std::string fault;  // why this build of Kiln cannot make the plan; empty if it can
};

// The whole entries of a cache or a bundle.
struct CacheContents {
  std::int64_t plans = 0;
  std::int64_t timings = 0;
  std::int64_t pins = 0;
  std::vector<std::string> damage = {};  // what verify() found
};

struct WarmOptions {
  DimValues dims = {};  // replaces the graphs' own values of these symbols
  // Symbols to warm for every value from `first` to `second`.
  std::map<std::string, std::pair<std::int64_t, std::int64_t>, std::less<>> ranges = {};
  int jobs = 0;  // 0: one for each processor
  // Called after each plan, one call at a time.
  std::function<void(const PlanInfo& plan, int done, int total)> progress = {};
};

struct TuneOptions {
  int candidates = 8;                     // how many of the ranking's first plans are timed
  std::chrono::milliseconds budget{200};  // of timing for one bucket, which its candidates share
};

struct WarmResult {
  int compiled = 0;  // kernels
  int hits = 0;      // plans that were there already
  std::vector<PlanInfo> plans;
  int timed = 0;  // candidates
};

// A plan is removed if it matches any of these.
struct ClearOptions {
  std::vector<std::string> keys = {};  // each a unique prefix of a key
  bool all = false;
  bool stale = false;
  std::optional<std::chrono::seconds> older_than = {};  // since its last use
};

struct Explanation {
  struct Candidate {
    std::string plan;
    int launches = 0;
  };
  struct Declined {
    std::string engine;
    std::string reason;
  };
  std::vector<Candidate> plans;  // best first
  std::vector<Declined> declined;
};

struct Counters {
  std::int64_t hits = 0;      // plans found in memory or in the cache
  std::int64_t misses = 0;    // plans built
  std::int64_t compiles = 0;  // kernels compiled
};

// Cheap to copy, and safe to share between threads. Opening one starts neither CUDA nor NVRTC.
class KILN_API Session {
 public:
  explicit Session(const SessionOptions& options = {});

  // A session serves one kind of GPU. This one if `device` is of that kind, else a new one with its options.
  Session for_device(int device) const;

  Plan plan(const Graph& graph, const PlanOptions& options = {}) const;

  // Compiles into the cache, and needs no GPU if one is named. Throws Error (storage) if it cannot store.
  WarmResult warm(List<Graph> graphs, const WarmOptions& options = {}) const;

  // As warm(), but first times each bucket's candidates on scratch memory, and stores the fastest. It needs
  // the GPU only for candidates that have no stored timing. A Plan keeps the buckets that it has loaded.
  WarmResult tune(List<Graph> graphs, const WarmOptions& options = {}, const TuneOptions& tuning = {}) const;

  std::vector<PlanInfo> list() const;
  // Streams the plans in constant memory.
  void list(const std::function<void(const PlanInfo&)>& visit) const;

  // Returns the number of plans removed. Plans in use keep working.
  std::int64_t clear(const ClearOptions& options) const;

  // Builds this plan for each bucket that the graph's dims fall in, and makes it the choice there, ahead of
  // any ranking. A Plan keeps the buckets that it has loaded, and other open sessions the pins that they have
  // read.
  std::vector<PinInfo> pin(const Graph& graph, std::string_view plan) const;
  // Newest first.
  std::vector<PinInfo> pins() const;
  // Takes unique prefixes of the pins' keys. Returns the number of pins removed.
  std::int64_t unpin(const std::vector<std::string>& keys) const;

  // Checks every checksum, and repairs nothing.
  CacheContents verify() const;
  // Writes all that the cache holds as one sealed file, and merges such a file into it.
  CacheContents export_bundle(const std::string& path) const;
  CacheContents import_bundle(const std::string& path) const;

  // Ranks the plans for these sizes, and compiles nothing.
  Explanation explain(const Graph& graph, List<Dim> dims = {}) const;

  Counters counters() const;

 private:
  friend struct SessionAccess;
  struct KILN_HIDDEN State;
  std::shared_ptr<State> state_;
};

}  // namespace kiln
