// What lies behind Plan and Launch: the checked way and the bare way to run a graph.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>
#include "api/session/request.h"
#include "api/session/session.h"
#include "api/session/signature.h"
#include "heuristics/buckets.h"
#include "jit/launch/executable.h"
#include "jit/launch/launch_block.h"

namespace kiln {

// A hash table that only grows, so that readers need no lock.
class BucketTable {
 public:
  const Executable* find(BucketId bucket) const {
    for (const Node* node = heads_[slot(bucket)].load(std::memory_order_acquire); node; node = node->next) {
      if (node->bucket == bucket) return node->executable.get();
    }
    return nullptr;
  }

  // Hides `replaced`, which is another bucket's if a launch was resized. If another thread was first, its
  // executable stays.
  const Executable& insert(BucketId bucket, std::unique_ptr<Executable> executable,
                           const Executable* replaced = nullptr) {
    const std::lock_guard lock(mutex_);
    if (const Executable* first = find(bucket); first != nullptr && first != replaced) return *first;
    std::atomic<const Node*>& head = heads_[slot(bucket)];
    nodes_.push_back(std::make_unique<Node>(Node{bucket, std::move(executable), head.load()}));
    head.store(nodes_.back().get(), std::memory_order_release);
    return *nodes_.back()->executable;
  }

 private:
  static constexpr int slot_bits = 6;

  struct Node {
    BucketId bucket;
    std::unique_ptr<Executable> executable;
    const Node* next;
  };

  // Fibonacci hashing: the top bits of a product with 2^64 / phi.
  static std::size_t slot(BucketId bucket) { return bucket * 0x9e3779b97f4a7c15 >> (64 - slot_bits); }

  std::array<std::atomic<const Node*>, 1 << slot_bits> heads_{};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Node>> nodes_;
};

struct Plan::State {
  State(std::shared_ptr<SessionState> owner, const Graph& graph, const PlanOptions& options);

  // Only the first call for a bucket may load or compile.
  const Executable& executable(Values symbols, int device) {
    const Executable* known = executables_.find(request->bucket(symbols));
    return known != nullptr ? *known : load(symbols, device, request);
  }

  // Puts the next plan with smaller clusters, and no more workspace, in the place of one that was refused.
  // Throws the refusal if there is none.
  const Executable& replace(const Executable& refused, const ClusterRefused& refusal, Values symbols,
                            int device);

  // For a caller who gives none. Puts Kiln's own plan in the place of one that calls a vendor's library, or
  // the general GEMM in the place of one that splits K or copies its operands. Null if there is no such plan,
  // or `chosen` was asked for.
  const Executable* without_workspace(const Executable& chosen, Values symbols, int device);

  // Needs no GPU if the session names one.
  std::size_t workspace_bytes(Values symbols, int device);
  // The one device that the views lie on, which may be current_device.
  int device_of(Signature::Views views) const;
  void execute(Signature::Views views, Stream stream, Workspace workspace);

  const std::shared_ptr<SessionState> session;
  const std::shared_ptr<const Request> request;
  const Signature signature;

 private:
  const Executable& load(Values symbols, int device, const std::shared_ptr<const Request>& wanted,
                         const Executable* replaced = nullptr);

  BucketTable executables_;
};

struct Launch::State {
  std::shared_ptr<SessionAccess::PlanState> plan;  // owns the block's executable
  LaunchBlock block;
};

// Throws Error (invalid_argument) unless the workspace serves a launch that needs this much.
void check_workspace(const Workspace& workspace, std::size_t needed);

}  // namespace kiln
