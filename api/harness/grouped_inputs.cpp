// Deals lines to groups, and poisons those that are left.
#include "api/harness/grouped_inputs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "jit/reference/evaluate.h"
#include "jit/reference/groups.h"
#include "reference/contents.cuh"

namespace kiln::harness {
namespace {

using namespace reference;
using Form = GroupedMatmulOp::Form;

Form form_of(const Node& product) { return std::get<GroupedMatmulOp>(product.op).form; }

// The rows, or the depth, that the groups divide.
std::int64_t divided_extent(const GraphDef& graph, const Node& product,
                            std::span<const std::int64_t> symbols) {
  const Shape& left = graph.values[product.inputs[GroupedMatmulOp::a]].shape;
  return left.end()[form_of(product) == Form::packed_depth ? -1 : -2].evaluate(symbols);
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
  Poisoner(Processor& processor, const GraphDef& graph, const Node& product,
           std::span<const std::int64_t> symbols, std::span<const Tensor> inputs)
      : processor_(processor), graph_(graph), product_(product), symbols_(symbols), inputs_(inputs) {
    const std::int64_t extent = divided_extent(graph, product, symbols);
    const std::vector<GroupRange> ranges =
        group_ranges(processor, form_of(product),
                     inputs[graph.values[product.inputs[GroupedMatmulOp::offsets]].input], extent);
    const std::int64_t pitch = form_of(product) == Form::masked_rows ? extent : 0;
    used_.resize(extent + pitch * (std::ssize(ranges) - 1));
    for (std::int64_t group = 0; group < std::ssize(ranges); ++group) {
      std::fill_n(used_.begin() + group * pitch + ranges[group].first, ranges[group].count, 1);
    }
  }

  // The groups divide the operand's axes from `first` up to `end`.
  void poison_operand(int position, int first, int end) const {
    ValueId value = product_.inputs[position];
    // A gated product reads its left operand twice.
    const bool is_private = is_read_only(value, [&](const Node& reader, int place) {
      return place == position && std::holds_alternative<GroupedMatmulOp>(reader.op) &&
             form_of(reader) == form_of(product_) &&
             reader.inputs[GroupedMatmulOp::offsets] == product_.inputs[GroupedMatmulOp::offsets];
    });
    if (!is_private) return;
    while (graph_.values[value].producer >= 0) {
      const Node& node = graph_.nodes[graph_.values[value].producer];
      const auto* op = std::get_if<DequantizeOp>(&node.op);
      const auto is_node = [&](const Node& reader, int /*place*/) { return &reader == &node; };
      if (op == nullptr || !is_read_only(node.inputs[0], is_node)) return;
      const bool by_line = op->layout == ScaleLayout::linear &&
                           graph_.values[node.inputs[1]].shape.size() == op->block.size() &&
                           std::count(op->block.begin() + first, op->block.begin() + end, 1) == end - first;
      if (by_line && is_read_only(node.inputs[1], is_node)) poison(graph_.values[node.inputs[1]].input, end);
      value = node.inputs[0];
    }
    poison(graph_.values[value].input, end);
  }

 private:
  template <class Predicate>
  bool is_read_only(ValueId value, Predicate is_expected) const {
    for (const Node& node : graph_.nodes) {
      for (int place = 0; place < std::ssize(node.inputs); ++place) {
        if (node.inputs[place] == value && !is_expected(node, place)) return false;
      }
    }
    return true;
  }

  void poison(int tensor, int end) const {
    if (tensor < 0 || used_.empty()) return;
    // With a stride of 0, an unused place is also a used one.
    const Extents strides = extents_at(graph_.tensors[tensor].strides, symbols_);
    if (std::count(strides.begin(), strides.end(), 0) > 0) return;
    const Tensor& target = inputs_[tensor];
    const Memory flags = processor_.copy_of<u8>(used_);
    processor_.run(PoisonSlots{flags.get(), std::ssize(used_), target.stride[end - 1], target},
                   target.count());
  }

  Processor& processor_;
  const GraphDef& graph_;
  const Node& product_;
  std::span<const std::int64_t> symbols_;
  std::span<const Tensor> inputs_;
  std::vector<u8> used_;  // for each line
};

}  // namespace

std::vector<double> make_offsets(const GraphDef& graph, const Node& product,
                                 std::span<const std::int64_t> symbols, GroupSizes sizes,
                                 std::mt19937_64& random) {
  const bool masked = form_of(product) == Form::masked_rows;
  const std::int64_t entries =
      graph.values[product.inputs[GroupedMatmulOp::offsets]].shape[0].evaluate(symbols);
  const std::int64_t extent = divided_extent(graph, product, symbols);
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

void poison_spare_lines(Processor& processor, const GraphDef& graph, const Node& product,
                        std::span<const std::int64_t> symbols, std::span<const Tensor> inputs) {
  const Poisoner poisoner(processor, graph, product, symbols, inputs);
  if (form_of(product) == Form::packed_depth) {
    poisoner.poison_operand(GroupedMatmulOp::a, 1, 2);
    poisoner.poison_operand(GroupedMatmulOp::b, 0, 1);
  } else {
    poisoner.poison_operand(GroupedMatmulOp::a, 0, form_of(product) == Form::masked_rows ? 2 : 1);
  }
}

}  // namespace kiln::harness
