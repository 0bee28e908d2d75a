// Reads lengths, offsets and page tables, and refuses those that would lead outside a tensor.
#include "jit/reference/sequences.h"

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln::reference {

using enum AttentionOp::Input;

int AttentionSequences::tensor(AttentionOp::Input input) const {
  return has(input) ? instance_.graph.values[node_.inputs[input]].input : -1;
}

Extents AttentionSequences::shape(AttentionOp::Input input) const {
  return has(input) ? instance_.shape(node_.inputs[input]) : Extents{};
}

int AttentionSequences::batch() const {
  if (!has(cu_seqlens_q)) return static_cast<int>(shape(q)[0]);
  const std::int64_t count = shape(cu_seqlens_q)[0] - 1;
  if (count < 0) fail(ErrorCode::invalid_argument, "{}: offsets need at least one entry", name(cu_seqlens_q));
  const bool dense_keys = !has(cu_seqlens_kv) && !has(page_table);
  for (const AttentionOp::Input input : {k, seqlens_kv, page_table}) {
    if (!(input == k ? dense_keys : has(input)) || shape(input)[0] == count) continue;
    fail(ErrorCode::invalid_argument, "{}: {} offsets make {} sequences, but the keys' batch is {}",
         name(cu_seqlens_q), count + 1, count, shape(input)[0]);
  }
  return static_cast<int>(count);
}

std::vector<double> AttentionSequences::numbers(AttentionOp::Input input) const {
  return read_values(instance_.processor, instance_.input(node_.inputs[input]));
}

std::vector<double> AttentionSequences::offsets(AttentionOp::Input input, std::int64_t tokens) const {
  if (!has(input)) return {};
  std::vector<double> values = numbers(input);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double least = i == 0 ? 0 : values[i - 1];
    if (values[i] >= least && values[i] <= tokens) continue;
    fail(ErrorCode::invalid_argument, "{}[{}] is {}, but offsets must rise from {} to at most the {} tokens",
         name(input), i, values[i], least, tokens);
  }
  return values;
}

std::vector<Sequence> AttentionSequences::at_capacity() const {
  const Extents queries = shape(q), keys = shape(k);
  const std::int64_t room = keys[1] * (has(page_table) ? shape(page_table)[1] : 1);
  // A pool without pages has room for nothing.
  const int capacity = keys[0] == 0 ? 0 : static_cast<int>(std::min(room, max_extent));
  std::vector<Sequence> sequences(batch());
  const std::vector<double> query_offsets = offsets(cu_seqlens_q, queries[0]);
  const std::vector<double> key_offsets = offsets(cu_seqlens_kv, keys[0]);
  for (int i = 0; i < std::ssize(sequences); ++i) {
    Sequence& sequence = sequences[i] = {i, 0, static_cast<int>(queries[1]), 0, capacity, 1};
    if (has(cu_seqlens_q)) {
      sequence.first_query = static_cast<int>(query_offsets[i]);
      sequence.queries = static_cast<int>(query_offsets[i + 1] - query_offsets[i]);
    }
    if (has(cu_seqlens_kv)) {
      sequence.first_key = static_cast<int>(key_offsets[i]);
      sequence.keys = static_cast<int>(key_offsets[i + 1] - key_offsets[i]);
    }
  }
  return sequences;
}

std::vector<Sequence> AttentionSequences::in_use() const {
  std::vector<Sequence> sequences = at_capacity();
  if (!has(seqlens_kv)) return sequences;
  const std::vector<double> lengths = numbers(seqlens_kv);
  for (Sequence& sequence : sequences) {
    const int length = static_cast<int>(lengths[sequence.batch]);
    if (length < 0 || length > sequence.keys) {
      fail(ErrorCode::invalid_argument,
           "{}[{}] is {}, but must be from 0 to the {} keys that there is room for", name(seqlens_kv),
           sequence.batch, length, sequence.keys);
    }
    sequence.keys = length;
  }
  return sequences;
}

std::vector<std::vector<int>> AttentionSequences::pages(std::span<const Sequence> sequences) const {
  const std::vector<double> table = numbers(page_table);
  const std::int64_t pool = shape(k)[0], page_size = shape(k)[1], width = shape(page_table)[1];
  std::vector<std::vector<int>> result;
  for (const Sequence& sequence : sequences) {
    std::vector<int>& used = result.emplace_back();
    for (std::int64_t i = 0; i < ceil_div(sequence.keys, page_size); ++i) {
      const int page = used.emplace_back(static_cast<int>(table[sequence.batch * width + i]));
      if (page >= 0 && page < pool) continue;
      fail(ErrorCode::invalid_argument, "{}[{}, {}] is {}, but the pages are 0 to {}", name(page_table),
           sequence.batch, i, page, pool - 1);
    }
  }
  return result;
}

}  // namespace kiln::reference
