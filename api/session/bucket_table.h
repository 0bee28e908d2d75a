// A plan's executables, by bucket.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "heuristics/buckets.h"
#include "jit/launch/executable.h"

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

  // If another thread was first, its executable stays.
  const Executable& insert(BucketId bucket, std::unique_ptr<Executable> executable) {
    const std::lock_guard lock(mutex_);
    if (const Executable* first = find(bucket)) return *first;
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

}  // namespace kiln
