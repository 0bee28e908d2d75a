// A graph's tensors at concrete sizes between guard bytes, and the check of what a run left in them.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "jit/reference/device/contents.cuh"
#include "jit/reference/inputs.h"
#include "jit/reference/processor.h"
#include "jit/reference/trial_options.h"

namespace kiln::reference {

// The first address from `place` on that is a multiple of `align`, and not of twice that.
inline u8* exactly_aligned(u8* place, std::int64_t align) {
  const auto address = reinterpret_cast<std::int64_t>(place);
  return place + ((align - address) & (2 * align - 1));
}

class Guarded {
 public:
  static constexpr std::int64_t guard_bytes = 4096;

  Guarded(Processor& processor, std::int64_t bytes, std::int64_t align)
      : words_((bytes + 2 * align + 2 * guard_bytes) / static_cast<std::int64_t>(sizeof(u64)) + 1),
        memory_(processor.allocate(words_ * sizeof(u64))),
        data_(exactly_aligned(memory_.get() + guard_bytes, align)) {}

  u8* data() const { return data_; }

  // The guards, and all between them.
  void poison(Processor& processor) const {
    processor.fill(memory_.get(), poison_byte, words_ * sizeof(u64));
  }

  // Looks for a byte that is not poison.
  void find_write(Processor& processor, Finding* finding) const {
    processor.run(FindWrite{reinterpret_cast<const u64*>(memory_.get()), finding}, words_);
  }
  // Where that byte lies, from data().
  std::int64_t distance(const Finding& finding) const {
    return static_cast<std::int64_t>(finding.first_fault) - (data_ - memory_.get());
  }

 private:
  std::int64_t words_;
  Memory memory_;
  u8* data_;
};

class TensorSet {
 public:
  // Starts as after reset(). Throws Error (invalid_argument) for sizes or contents that do not fit the graph.
  TensorSet(Processor& processor, Graph graph, List<Dim> dims, const TrialOptions& options = {});

  const GraphDef& def() const { return GraphAccess::def(graph_); }
  std::span<const std::int64_t> symbols() const { return symbols_; }

  // In binding order.
  const std::vector<Array>& arrays() const { return arrays_; }
  const Array& array(std::string_view name) const;
  // From a tensor's first element to the end of its last.
  std::int64_t span_bytes(int tensor) const;
  // As declared for it, or for the output that overwrites it if that is more.
  int alignment(int tensor) const;
  // About how much memory a run reads and writes.
  std::int64_t touched_bytes() const;

  // The same size gives the same memory.
  u8* workspace(std::int64_t bytes);

  // Restores the inputs, and poisons all else.
  void reset();
  // Leaves the tensors' elements as they are.
  Verdict verify();

  // Copies of the outputs as they are now, and whether they are now near such copies: within a small part of
  // each one's largest element, which any order of rounding keeps to, and a wrong tile does not.
  std::vector<Tensor> save_outputs();
  bool outputs_are_near(const std::vector<Tensor>& saved);

  // The reference's outputs, in binding order. They are computed on the first call.
  const std::vector<Tensor>& expected();

 private:
  int input_count() const { return static_cast<int>(inputs_.tensors.size()); }
  Instance instance() const { return {processor_, def(), symbols_, inputs_.tensors}; }
  void place(int tensor);
  std::string describe_element(int tensor, i64 index, const Array& wanted) const;

  Processor& processor_;
  Graph graph_;
  std::vector<std::int64_t> symbols_;
  Inputs inputs_;
  bool p_in_f16_;
  std::vector<Guarded> buffers_;  // an output shares its alias's
  std::vector<Array> arrays_;
  std::map<std::int64_t, Guarded> workspaces_;
  std::vector<Tensor> expected_;
};

}  // namespace kiln::reference
