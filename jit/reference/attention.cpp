// Evaluates attention and its backward pass, from the op's lengths, offsets and page table.
#include "jit/reference/attention.h"
#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <vector>
#include "jit/graph/ops/attention_rules.h"
#include "jit/reference/device/attention_backward.cuh"
#include "jit/reference/device/contents.cuh"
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
  std::vector<AttentionOp::Input> batched = inputs_by_sequence(instance_.graph, node_.inputs);
  if (!has(cu_seqlens_kv) && !has(page_table)) batched.push_back(k);
  for (const AttentionOp::Input input : batched) {
    if (shape(input)[0] == count) continue;
    fail(ErrorCode::invalid_argument, "{}: {} offsets make {} sequences, but the batch of {} is {}",
         name(cu_seqlens_q), count + 1, count, input_name(input), shape(input)[0]);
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

std::vector<int> AttentionSequences::counts(AttentionOp::Input input, std::span<const Sequence> sequences,
                                            int Sequence::*most) const {
  if (!has(input)) return {};
  const std::vector<double> values = numbers(input);
  for (const Sequence& sequence : sequences) {
    if (values[sequence.batch] >= 0 && values[sequence.batch] <= sequence.*most) continue;
    fail(ErrorCode::invalid_argument, "{}[{}] is {}, but must be from 0 to the {} {} that there is room for",
         name(input), sequence.batch, values[sequence.batch], sequence.*most,
         most == &Sequence::keys ? "keys" : "queries");
  }
  return {values.begin(), values.end()};
}

std::vector<Sequence> AttentionSequences::in_use() const {
  std::vector<Sequence> sequences = at_capacity();
  for (auto each = sequences.begin(); const int length : counts(seqlens_q, sequences, &Sequence::queries))
    (each++)->queries = length;
  for (auto each = sequences.begin(); const int length : counts(seqlens_kv, sequences, &Sequence::keys))
    (each++)->keys = length;
  for (auto each = sequences.begin(); const int start : counts(kv_starts, sequences, &Sequence::keys)) {
    each->key_start = start;
    each->first_key += start;
    (each++)->keys -= start;
  }
  return sequences;
}

std::vector<std::vector<int>> AttentionSequences::pages(std::span<const Sequence> sequences) const {
  const std::vector<double> table = numbers(page_table);
  const std::int64_t pool = shape(k)[0], page_size = shape(k)[1], width = shape(page_table)[1];
  std::vector<std::vector<int>> result;
  for (const Sequence& sequence : sequences) {
    std::vector<int>& used = result.emplace_back();
    for (std::int64_t i = 0; i < ceil_div(sequence.key_start + sequence.keys, page_size); ++i) {
      const int page = used.emplace_back(static_cast<int>(table[sequence.batch * width + i]));
      if (page >= 0 && page < pool) continue;
      fail(ErrorCode::invalid_argument, "{}[{}, {}] is {}, but the pages are 0 to {}", name(page_table),
           sequence.batch, i, page, pool - 1);
    }
  }
  return result;
}

namespace {

int most_repeats(const std::vector<int>& pages) {
  std::map<int, int> uses;
  int most = 1;
  for (const int page : pages) most = std::max(most, ++uses[page]);
  return most;
}

// The queries or the keys.
using Side = int Sequence::*;

// Whether a result has rows that no sequence uses.
bool has_spare_rows(const Array& result, std::span<const Sequence> sequences, Side side) {
  i64 rows = 0;
  for (const Sequence& sequence : sequences) rows += sequence.*side;
  return rows < result.shape[0] * (result.rank == 3 ? 1 : result.shape[1]);
}

void clear(Processor& processor, const Array& result) {
  processor.fill(result.data, 0, result.count() * sizeof(Bounded));
}

// As [batch, KV head], with a stride of 0 where one scale serves all.
Array by_sequence_and_head(Array scales) {
  if (scales.count() == 1) scales.stride[1] = 0;
  if (scales.count() == 1 || scales.shape[0] == 1) scales.stride[0] = 0;
  return scales;
}

// What both passes know of the scores, over tiles of one side of each sequence.
struct TiledScores {
  TiledScores(Processor& processor, const AttentionOp& op, const AttentionInputs& given,
              std::span<const Sequence> sequences, Side side) {
    std::vector<RowTile> tiles;
    for (const Sequence& sequence : sequences) {
      for (int row = 0; row < sequence.*side; row += tile_size) tiles.push_back({sequence, row});
    }
    tile_memory = processor.copy_of<RowTile>(tiles);
    const std::vector<Tensor>& inputs = given.tensors;
    task = {.q = with_batch(inputs[AttentionOp::q], 4),
            .k = with_batch(inputs[AttentionOp::k], 4),
            .v = with_batch(inputs[AttentionOp::v], 4),
            .qv = with_batch(inputs[AttentionOp::qv], 4),
            .q_scale = by_sequence_and_head(inputs[AttentionOp::q_scale]),
            .k_scale = by_sequence_and_head(inputs[AttentionOp::k_scale]),
            .v_scale = by_sequence_and_head(inputs[AttentionOp::v_scale]),
            .page_table = inputs[AttentionOp::page_table],
            .sinks = inputs[AttentionOp::sinks],
            .seed = inputs[AttentionOp::seed],
            .functions = given.functions.program(),
            .tiles = reinterpret_cast<const RowTile*>(tile_memory.get()),
            .tile_count = std::ssize(tiles),
            .operands = format_of(op.operand_dtype),
            .window_left = op.window_left,
            .window_right = op.window_right,
            .bottom_right = op.bottom_right,
            .lse_base2 = op.lse_base2,
            .scale = op.scale,
            .softcap = op.softcap,
            .dropout = op.dropout};
  }

  Memory tile_memory;
  Attention task;  // without its results
};

template <class WithFunctions, class Task>
void run_either(Processor& processor, const Task& task, const AttentionInputs& inputs) {
  if (inputs.functions.is_empty()) return processor.run(task, task.blocks());
  processor.run(WithFunctions{task}, task.blocks());
}

}  // namespace

Tensor compute_attention(Processor& processor, const AttentionOp& op, DType p_dtype,
                         const AttentionInputs& inputs, std::span<const Array> outputs) {
  const AttentionSequences& sequences = inputs.sequences;
  std::vector<Sequence> in_use = sequences.in_use();
  if (sequences.has(AttentionOp::page_table)) {
    const std::vector<std::vector<int>> pages = sequences.pages(in_use);
    for (Sequence& sequence : in_use) sequence.repeats = most_repeats(pages[sequence.batch]);
  }
  const Array &o = outputs[AttentionOp::o], &lse = outputs[AttentionOp::lse];
  Tensor probabilities = allocate(processor, bounded_format, extents_of(lse));
  if (has_spare_rows(o, in_use, &Sequence::queries)) {
    clear(processor, o);
    clear(processor, probabilities);
    write(processor, lse, std::array{-std::numeric_limits<double>::infinity()});
  }

  TiledScores scores(processor, op, inputs, in_use, &Sequence::queries);
  Attention& task = scores.task;
  task.o = with_batch(o, 4);
  task.lse = with_batch(lse, 3);
  task.largest_probability = with_batch(probabilities, 3);
  task.p_format = format_of(p_dtype);
  run_either<AttentionWithFunctions>(processor, task, inputs);
  return probabilities;
}

void compute_gradients(Processor& processor, const AttentionOp& op, const AttentionInputs& given,
                       std::span<const Array> outputs) {
  using Backward = AttentionBackwardOp;
  const std::vector<Tensor>& inputs = given.tensors;
  const Array d_o = with_batch(inputs[AttentionOp::d_o], 4);
  const Tensor delta = allocate(processor, bounded_format, extents_of(inputs[AttentionOp::saved_lse]));
  const Tensor natural_lse = allocate(processor, bounded_format, extents_of(delta));
  const GradientRows rows{.o = permute(with_batch(inputs[AttentionOp::saved_o], 4), {0, 2, 1, 3}),
                          .d_o = permute(d_o, {0, 2, 1, 3}),
                          .lse = inputs[AttentionOp::saved_lse],
                          .delta = with_batch(delta, 3),
                          .natural_lse = with_batch(natural_lse, 3),
                          .lse_base2 = op.lse_base2};
  processor.run(rows, delta.count());

  const std::vector<Sequence> in_use = given.sequences.in_use();
  const Memory sequence_memory = processor.copy_of<Sequence>(in_use);
  processor.run(
      SinkGradient{inputs[AttentionOp::sinks], rows.delta, rows.natural_lse, outputs[Backward::dsinks],
                   reinterpret_cast<const Sequence*>(sequence_memory.get()), std::ssize(in_use)},
      outputs[Backward::dsinks].count());

  const auto compute = [&](AttentionGradient::Kind kind, Side side, const Array& result) {
    const TiledScores scores(processor, op, given, in_use, side);
    const AttentionGradient task{kind, scores.task, d_o, rows.delta, rows.natural_lse, result};
    run_either<AttentionGradientWithFunctions>(processor, task, given);
  };
  for (const auto kind : {AttentionGradient::dq, AttentionGradient::dk, AttentionGradient::dv}) {
    const Side side = kind == AttentionGradient::dq ? &Sequence::queries : &Sequence::keys;
    if (has_spare_rows(outputs[kind], in_use, side)) clear(processor, outputs[kind]);
    compute(kind, side, with_batch(outputs[kind], 4));
  }
  if (outputs.size() <= Backward::dbias) return;
  clear(processor, outputs[Backward::dbias]);
  compute(AttentionGradient::dbias, &Sequence::queries, permute(outputs[Backward::dbias], {0, 2, 1, 3}));
}

}  // namespace kiln::reference
