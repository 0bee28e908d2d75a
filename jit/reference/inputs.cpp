// Makes a graph's inputs: about normal, valid where an op reads indices, and NaN where no kernel may read.
#include "jit/reference/inputs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "jit/reference/attention.h"
#include "jit/reference/device/contents.cuh"
#include "jit/reference/evaluate.h"
#include "jit/reference/groups.h"
#include "jit/support/fail.h"
#include "jit/support/math.h"
#include "jit/support/text.h"

namespace kiln::reference {
namespace {

using enum AttentionOp::Input;
using Form = GroupedMatmulOp::Form;

// Whether one of an input's first `axes` has a stride of 0, so that an unused place is also a used one.
bool shares_places(const Instance& instance, ValueId input, int axes) {
  const Extents strides = instance.extents(input_of(instance.graph, input)->strides);
  for (int axis = 0; axis < axes; ++axis) {
    if (strides[axis] == 0 && instance.input(input).shape[axis] > 1) return true;
  }
  return false;
}

// A slot is all that has the same indices on the first `axes`, and `used` has a flag for each slot and then
// starts again. Leaves alone a value that is computed, or whose slots share places. Gives the bytes of the
// slots that `used` marks as unused, once.
std::int64_t poison_slots(const Instance& instance, ValueId value, int axes, const std::vector<u8>& used) {
  if (!input_of(instance.graph, value) || used.empty() || shares_places(instance, value, axes)) return 0;
  const Tensor& target = instance.input(value);
  const std::int64_t slot_elements = target.stride[axes - 1];
  const Memory flags = instance.processor.copy_of<u8>(used);
  instance.processor.run(PoisonSlots{flags.get(), std::ssize(used), slot_elements, target}, target.count());
  return target.format.bytes_for(std::count(used.begin(), used.end(), 0) * slot_elements);
}

Form form_of(const Node& gemm) { return std::get<GroupedMatmulOp>(gemm.op).form; }

// The rows, or the K, that the groups divide.
std::int64_t divided_extent(const Instance& instance, const Node& gemm) {
  return instance.shape(gemm.inputs[GroupedMatmulOp::a]).end()[form_of(gemm) == Form::packed_k ? -1 : -2];
}

// Each group's share, from 0 to 1. The first is never empty, so that there is always something to check.
std::vector<double> shares(std::int64_t groups, GroupSizes sizes, std::mt19937_64& random) {
  std::vector<double> result(groups, 1);
  for (std::int64_t group = 1; group < groups && sizes != GroupSizes::even; ++group) {
    const double uneven = random() % 6 == 0 ? 0 : static_cast<double>(1 + random() % 1000) / 1000;
    result[group] = sizes == GroupSizes::skewed ? 1 / static_cast<double>(group + 1) : uneven;
  }
  return result;
}

class Poisoner {
 public:
  Poisoner(const Instance& instance, const Node& gemm) : instance_(instance), gemm_(gemm) {
    const std::int64_t extent = divided_extent(instance, gemm);
    const std::vector<GroupRange> ranges = group_ranges(
        instance.processor, form_of(gemm), instance.input(gemm.inputs[GroupedMatmulOp::offsets]), extent);
    const std::int64_t pitch = form_of(gemm) == Form::masked_rows ? extent : 0;
    used_.resize(extent + pitch * (std::ssize(ranges) - 1));
    for (std::int64_t group = 0; group < std::ssize(ranges); ++group) {
      std::fill_n(used_.begin() + group * pitch + ranges[group].first, ranges[group].count, 1);
    }
  }

  // The groups divide the operand's axes from `first` up to `end`.
  void poison_operand(int position, int first, int end) const {
    ValueId value = gemm_.inputs[position];
    // A dual GEMM reads its left operand twice.
    const bool is_private = has_only_readers(value, [&](const Node& reader, int place) {
      return place == position && std::holds_alternative<GroupedMatmulOp>(reader.op) &&
             form_of(reader) == form_of(gemm_) &&
             reader.inputs[GroupedMatmulOp::offsets] == gemm_.inputs[GroupedMatmulOp::offsets];
    });
    if (!is_private) return;
    const GraphDef& graph = instance_.graph;
    while (const auto* op = made_by<DequantizeOp>(graph, value)) {
      const Node& node = *producer_of(graph, value);
      const ValueId data = node.inputs[0], scales = node.inputs[1];
      const auto is_node = [&](const Node& reader, int /*place*/) { return &reader == &node; };
      if (!has_only_readers(data, is_node)) return;
      const bool by_line = op->layout == ScaleLayout::linear &&
                           graph.values[scales].shape.size() == op->block.size() &&
                           std::count(op->block.begin() + first, op->block.begin() + end, 1) == end - first;
      if (by_line && has_only_readers(scales, is_node)) poison_slots(instance_, scales, end, used_);
      value = data;
    }
    poison_slots(instance_, value, end, used_);
  }

 private:
  template <class Predicate>
  bool has_only_readers(ValueId value, Predicate is_expected) const {
    for (const Node& node : instance_.graph.nodes) {
      for (int place = 0; place < std::ssize(node.inputs); ++place) {
        if (node.inputs[place] == value && !is_expected(node, place)) return false;
      }
    }
    return true;
  }

  const Instance& instance_;
  const Node& gemm_;
  std::vector<u8> used_;  // for each line
};

std::vector<double> make_offsets(const Instance& instance, const Node& gemm, GroupSizes sizes,
                                 std::mt19937_64& random) {
  const bool masked = form_of(gemm) == Form::masked_rows;
  const std::int64_t entries = instance.shape(gemm.inputs[GroupedMatmulOp::offsets])[0];
  const std::int64_t extent = divided_extent(instance, gemm);
  const std::int64_t used = sizes == GroupSizes::uneven ? extent - extent / 16 : extent;

  std::vector<double> numbers = shares(masked ? entries : entries - 1, sizes, random);
  if (!masked) {
    std::partial_sum(numbers.begin(), numbers.end(), numbers.begin());
    numbers.insert(numbers.begin(), 0);
  }
  const double whole = masked ? 1 : numbers.back();
  for (double& number : numbers) number = std::rint(number / whole * static_cast<double>(used));
  return numbers;
}

// Puts NaN in the data and the scales that belong to no group, unless another op reads them.
void poison_spare_lines(const Instance& instance, const Node& gemm) {
  const Poisoner poisoner(instance, gemm);
  if (form_of(gemm) == Form::packed_k) {
    poisoner.poison_operand(GroupedMatmulOp::a, 1, 2);
    poisoner.poison_operand(GroupedMatmulOp::b, 0, 1);
  } else {
    poisoner.poison_operand(GroupedMatmulOp::a, 0, form_of(gemm) == Form::masked_rows ? 2 : 1);
  }
}

// The forward pass's O and LSE, not yet rounded.
std::vector<Tensor> saved_results(const Instance& instance, const Node& backward) {
  const GraphDef& graph = instance.graph;
  GraphDef forward = graph;
  forward.nodes.resize(&backward - graph.nodes.data());
  forward.tensors.resize(instance.inputs.size());
  Node node{std::get<AttentionBackwardOp>(backward.op).forward, backward.inputs, {}};
  std::fill(node.inputs.begin() + AttentionOp::saved_o, node.inputs.begin() + AttentionOp::seqlens_q,
            no_value);
  for (const Shape& shape : {graph.values[backward.inputs[AttentionOp::saved_o]].shape,
                             graph.values[backward.inputs[AttentionOp::saved_lse]].shape, Shape()}) {
    node.outputs.push_back(static_cast<ValueId>(forward.values.size()));
    forward.values.push_back({.shape = shape, .producer = static_cast<int>(forward.nodes.size())});
  }
  for (const int result : {AttentionOp::o, AttentionOp::lse})
    forward.tensors.push_back({.value = node.outputs[result], .is_output = true});
  forward.nodes.push_back(std::move(node));
  return evaluate({instance.processor, forward, instance.symbols, instance.inputs});
}

class InputMaker {
 public:
  InputMaker(const Instance& instance, const TrialOptions& options)
      : instance_(instance),
        processor_(instance.processor),
        graph_(instance.graph),
        random_(options.seed),
        full_sequences_(options.full_sequences) {
    for (const TensorDef& tensor : graph_.tensors) {
      if (tensor.is_output) break;
      const Tensor& made = inputs_.tensors.emplace_back(
          allocate(processor_, format_of(tensor.dtype), instance.shape(tensor.value)));
      processor_.run(Randomize{random_(), made, holds_scales(tensor.value)}, made.count());
    }
    instance_.inputs = inputs_.tensors;
    chosen_.resize(inputs_.tensors.size());
  }

  void give(const std::string& name, const std::vector<double>& numbers) {
    const auto names = graph_.tensor_names.begin();
    const int tensor =
        static_cast<int>(parse_choice(name, "an input", {names, names + std::ssize(inputs_.tensors)}));
    const i64 count = inputs_.tensors[tensor].count();
    if (numbers.size() != 1 && std::ssize(numbers) != count) {
      fail(ErrorCode::invalid_argument, "{}: {} numbers were given for its {} elements", name, numbers.size(),
           count);
    }
    set(tensor, numbers);
  }

  Inputs finish(GroupSizes groups) && {
    for (const Node& node : graph_.nodes) {
      if (std::holds_alternative<AttentionOp>(node.op)) prepare(node);
      if (std::holds_alternative<AttentionBackwardOp>(node.op)) prepare_backward(node);
      if (std::holds_alternative<GroupedMatmulOp>(node.op)) prepare_groups(node, groups);
      if (indexed_axis(node.op)) prepare_indices(node);
    }
    return std::move(inputs_);
  }

 private:
  bool is_open(int tensor) const { return tensor != -1 && !chosen_[tensor]; }

  void set(int tensor, std::span<const double> numbers) {
    write(processor_, inputs_.tensors[tensor], numbers);
    chosen_[tensor] = true;
  }

  // From 0 to `most`. Unlike the standard distributions, it gives the same numbers with every library.
  std::int64_t up_to(std::int64_t most) { return static_cast<std::int64_t>(random_() % (most + 1)); }
  bool now_and_then() { return up_to(7) == 0; }

  void prepare(const Node& node) {
    const AttentionSequences op(instance_, node);
    for (const AttentionOp::Input scale : {q_scale, k_scale, v_scale}) {
      if (!is_open(op.tensor(scale))) continue;
      std::vector<double> scales(inputs_.tensors[op.tensor(scale)].count());
      for (double& each : scales) each = 0.5 + up_to(1000) / 1000.0;
      set(op.tensor(scale), scales);
    }
    if (is_open(op.tensor(cu_seqlens_q))) set(op.tensor(cu_seqlens_q), offsets(op.batch(), op.shape(q)[0]));
    if (is_open(op.tensor(cu_seqlens_kv))) set(op.tensor(cu_seqlens_kv), offsets(op.batch(), op.shape(k)[0]));
    if (is_open(op.tensor(seqlens_q))) set(op.tensor(seqlens_q), lengths(op, &Sequence::queries));
    if (is_open(op.tensor(seqlens_kv))) set(op.tensor(seqlens_kv), lengths(op, &Sequence::keys));
    if (is_open(op.tensor(kv_starts))) set(op.tensor(kv_starts), starts(op));
    const std::vector<Sequence> sequences = op.in_use();
    if (is_open(op.tensor(page_table))) {
      const bool junk =
          readers(node.inputs[page_table]) == 1 && !shares_places(instance_, node.inputs[page_table], 1);
      set(op.tensor(page_table), table(op, sequences, junk));
    }
    if (op.has(seqlens_q)) poison_spare_queries(node, {q, qv});
    if (!op.has(seqlens_kv) && !op.has(kv_starts) && !op.has(cu_seqlens_kv) && !op.has(page_table)) return;

    const std::vector<u8> used = used_slots(op, sequences, std::get_if<AttentionOp>(&node.op));
    const int roles = node.inputs[k] == node.inputs[v] ? 2 : 1;
    if (readers(node.inputs[k]) == roles) poison(node.inputs[k], used);
    if (readers(node.inputs[v]) == 1) poison(node.inputs[v], used);
  }

  void prepare_backward(const Node& node) {
    prepare(node);
    const AttentionSequences op(instance_, node);
    if (op.has(cu_seqlens_q) || op.has(seqlens_q)) poison_spare_queries(node, {q, d_o});
    const std::array saved{graph_.values[node.inputs[AttentionOp::saved_o]].input,
                           graph_.values[node.inputs[AttentionOp::saved_lse]].input};
    if (!is_open(saved[0]) && !is_open(saved[1])) return;
    const std::vector<Tensor> results = saved_results(instance_, node);
    for (std::size_t i = 0; i < saved.size(); ++i) {
      if (is_open(saved[i])) processor_.run(Copy{results[i], inputs_.tensors[saved[i]]}, results[i].count());
    }
  }

  void poison_spare_queries(const Node& node, List<AttentionOp::Input> inputs) {
    const AttentionSequences op(instance_, node);
    const std::int64_t run = op.has(cu_seqlens_q) ? 0 : op.shape(q)[1];
    std::vector<u8> used(op.shape(q)[0] * (op.has(cu_seqlens_q) ? 1 : run));
    for (const Sequence& sequence : op.in_use())
      std::fill_n(used.begin() + sequence.batch * run + sequence.first_query, sequence.queries, 1);
    for (const AttentionOp::Input input : inputs) {
      if (op.has(input) && readers(node.inputs[input]) == 1) poison(node.inputs[input], used);
    }
  }

  void prepare_indices(const Node& node) {
    const ValueId indices = under_views(graph_, node.inputs[1]);
    const int tensor = graph_.values[indices].input;
    const std::int64_t extent = instance_.shape(node.inputs[0])[indexed_axis(node.op).value()];
    if (extent == 0 || !is_open(tensor)) return;
    std::vector<double> drawn(instance_.input(indices).count());
    for (double& index : drawn) index = static_cast<double>(random_() % extent);
    set(tensor, drawn);
  }

  void prepare_groups(const Node& node, GroupSizes sizes) {
    const int tensor = graph_.values[node.inputs[GroupedMatmulOp::offsets]].input;
    if (is_open(tensor)) set(tensor, make_offsets(instance_, node, sizes, random_));
    poison_spare_lines(instance_, node);
  }

  bool holds_scales(ValueId value) const {
    return std::any_of(graph_.nodes.begin(), graph_.nodes.end(), [&](const Node& node) {
      return std::holds_alternative<DequantizeOp>(node.op) && node.inputs[1] == value;
    });
  }

  int readers(ValueId value) const {
    std::int64_t count = 0;
    for (const Node& node : graph_.nodes) count += std::count(node.inputs.begin(), node.inputs.end(), value);
    return static_cast<int>(count);
  }

  std::vector<double> offsets(int batch, std::int64_t tokens) {
    std::vector<double> cuts{0};
    while (std::ssize(cuts) < batch) cuts.push_back(now_and_then() ? cuts.back() : up_to(tokens));
    if (batch > 0) cuts.push_back(!full_sequences_ && now_and_then() ? tokens - tokens / 8 : tokens);
    std::sort(cuts.begin(), cuts.end());
    return cuts;
  }

  // The first sequence is never empty, so that there is always something to check and to time.
  std::vector<double> lengths(const AttentionSequences& op, int Sequence::*side) {
    std::vector<double> result;
    for (const Sequence& room : op.at_capacity()) {
      const bool empty = room.*side == 0 || (room.batch > 0 && now_and_then());
      const bool full = full_sequences_ || (!empty && now_and_then());
      result.push_back(full ? room.*side : empty ? 0 : 1 + up_to(room.*side - 1));
    }
    return result;
  }

  std::vector<double> starts(const AttentionSequences& op) {
    set(op.tensor(kv_starts), std::array{0.0});
    std::vector<double> result;
    for (const Sequence& sequence : op.in_use()) {
      const bool empty = sequence.batch > 0 && now_and_then();
      result.push_back(full_sequences_ ? 0 : empty ? sequence.keys : up_to(sequence.keys / 2));
    }
    return result;
  }

  // Deals pages from a shuffled pool, which starts again when it runs out. Entries past a sequence's end
  // are junk, or else pages too.
  std::vector<double> table(const AttentionSequences& op, std::span<const Sequence> sequences, bool junk) {
    const std::int64_t page_size = op.shape(k)[1], width = op.shape(page_table)[1];
    std::vector<int> pool(op.shape(k)[0]);
    std::iota(pool.begin(), pool.end(), 0);
    for (std::int64_t i = std::ssize(pool) - 1; i > 0; --i) std::swap(pool[i], pool[up_to(i)]);

    std::vector<double> entries;
    std::size_t dealt = 0;
    for (const Sequence& sequence : sequences) {
      const std::int64_t used =
          junk || pool.empty() ? ceil_div(sequence.key_start + sequence.keys, page_size) : width;
      for (std::int64_t i = 0; i < width; ++i) {
        entries.push_back(i < used ? pool[dealt++ % pool.size()] : static_cast<std::int32_t>(random_()));
      }
    }
    return entries;
  }

  // One flag for each key's place in K and V. Only a forward pass has pages.
  std::vector<u8> used_slots(const AttentionSequences& op, std::span<const Sequence> sequences,
                             const AttentionOp* forward) const {
    const Extents keys = op.shape(k);
    const std::int64_t run = op.has(cu_seqlens_kv) ? 1 : keys[1];
    std::vector<u8> used(keys[0] * run);
    const auto mark = [&](std::int64_t first, std::int64_t count) {
      std::fill_n(used.begin() + first, count, 1);
    };
    if (!op.has(page_table)) {
      for (const Sequence& sequence : sequences) {
        mark(sequence.first_key + (op.has(cu_seqlens_kv) ? 0 : sequence.batch * run), sequence.keys);
      }
      return used;
    }
    const std::vector<std::vector<int>> pages = op.pages(sequences);
    for (const Sequence& sequence : sequences) {
      const std::int64_t diagonal = forward->bottom_right ? sequence.keys - sequence.queries : 0;
      const std::int64_t first_seen = forward->window_left < 0 ? 0 : diagonal - forward->window_left;
      const std::int64_t last_seen =
          forward->window_right < 0 ? sequence.keys : diagonal + sequence.queries - 1 + forward->window_right;
      for (std::int64_t first = -sequence.key_start; const int page : pages[sequence.batch]) {
        const std::int64_t skipped = std::clamp<std::int64_t>(-first, 0, run);
        if (first + run > first_seen && first <= last_seen)
          mark(page * run + skipped, std::min(sequence.keys - first, run) - skipped);
        first += run;
      }
    }
    return used;
  }

  // A slot has all the heads of one position.
  void poison(ValueId rows, const std::vector<u8>& used) {
    const int axes = static_cast<int>(graph_.values[rows].shape.size()) - 2;
    inputs_.unused_bytes += poison_slots(instance_, rows, axes, used);
  }

  Instance instance_;
  Processor& processor_;
  const GraphDef& graph_;
  std::mt19937_64 random_;
  const bool full_sequences_;
  Inputs inputs_;
  std::vector<bool> chosen_;  // for each input: whether its contents are final
};

}  // namespace

Inputs make_inputs(const Instance& instance, const TrialOptions& options) {
  InputMaker maker(instance, options);
  for (const auto& [name, numbers] : options.inputs) maker.give(name, numbers);
  return std::move(maker).finish(options.groups);
}

}  // namespace kiln::reference
