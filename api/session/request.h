// What a plan is asked for: a graph, and perhaps a forced name.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "heuristics/buckets.h"
#include "jit/graph/problem.h"
#include "jit/launch/formula.h"
#include "jit/launch/variant.h"
#include "jit/support/hash.h"
#include "jit/target/gpu_profile.h"
#include "kiln/mode.h"

namespace kiln {

// Immutable. `symbols` are always the values of the graph's symbols.
class Request {
 public:
  // Throws Error (invalid_graph) if the graph is not whole.
  Request(Graph graph, std::string forced_name);

  const Graph& graph() const { return graph_; }
  const GraphDef& def() const { return GraphAccess::def(graph_); }
  const Problem& problem() const { return canonical_.problem; }
  const Key& problem_key() const { return problem_key_; }
  const std::string& forced_name() const { return forced_name_; }

  // A symbol whose value decides the bucket, with the greatest value of each of its buckets.
  struct Bucketed {
    int symbol;
    int size;  // its index in the problem
    std::span<const std::int64_t> bounds;
  };
  // Empty for a forced plan, which serves all sizes.
  const std::vector<Bucketed>& bucketed() const { return bucketed_; }

  // The ends of a symbol's range, and the greatest value of each of its buckets between them.
  std::vector<std::int64_t> cover(std::string_view symbol, std::int64_t first, std::int64_t last) const;

  // Allocates nothing.
  BucketId bucket(Values symbols) const;
  std::vector<SizeRange> ranges(BucketId bucket) const { return buckets_.ranges(bucket); }
  // "m=65..128"
  std::string describe(BucketId bucket) const;
  // "linear (m=65..128)"
  std::string subject(BucketId bucket) const;
  // The graph's symbol for one of the problem's sizes.
  const std::string& size_name(int size) const;
  // As PlanRecord::bounds.
  std::string bounds(BucketId bucket) const;
  // As Timing::sizes.
  std::string concrete_sizes(Values symbols) const;

  Key plan_key(BucketId bucket, const GpuProfile& gpu, Mode mode) const;

  // A variant of the problem, over the graph's symbols and in its binding order.
  Variant bind(const Variant& variant) const;

  // The same request with no input marked `constant`, or null if it has none.
  std::shared_ptr<const Request> without_constants() const;

 private:
  Graph graph_;
  std::string forced_name_;
  CanonicalGraph canonical_;
  Key problem_key_;
  Buckets buckets_;
  std::vector<Bucketed> bucketed_;
};

// The request of a stored plan. Nothing if this build no longer reads its graph, or gives it another
// canonical form, in which its tensors and sizes may have another order.
std::optional<Request> stored_request(std::string_view graph_json, const Key& problem);

// Calls `visit` with `symbols` set to each combination of choices[i] for bucketed()[i]. Throws Error
// (invalid_argument) at once if there are too many.
void for_each_combination(const Request& request, const std::vector<std::vector<std::int64_t>>& choices,
                          std::vector<std::int64_t> symbols, const std::function<void(Values)>& visit);

// The bounds of the buckets that `first` to `last` fall in, each cut down to `last`.
std::vector<std::int64_t> one_per_bucket(std::span<const std::int64_t> bounds, std::int64_t first,
                                         std::int64_t last);

}  // namespace kiln
