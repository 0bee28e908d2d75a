// Deals lines to groups, and poisons those that are left.
#include "api/harness/grouped_inputs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "api/harness/poison.h"
#include "jit/graph/origins.h"
#include "jit/reference/groups.h"

namespace kiln::harness {
namespace {

using namespace reference;
using Form = GroupedMatmulOp::Form;

Form form_of(const Node& product) { return std::get<GroupedMatmulOp>(product.op).form; }

// The rows, or the depth, that the groups divide.
std::int64_t divided_extent(const Instance& instance, const Node& product) {
  return instance.shape(product.inputs[GroupedMatmulOp::a])
      .end()[form_of(product) == Form::packed_depth ? -1 : -2];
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
  Poisoner(const Instance& instance, const Node& product) : instance_(instance), product_(product) {
    const std::int64_t extent = divided_extent(instance, product);
    const std::vector<GroupRange> ranges =
        group_ranges(instance.processor, form_of(product),
                     instance.input(product.inputs[GroupedMatmulOp::offsets]), extent);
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
    const bool is_private = has_only_readers(value, [&](const Node& reader, int place) {
      return place == position && std::holds_alternative<GroupedMatmulOp>(reader.op) &&
             form_of(reader) == form_of(product_) &&
             reader.inputs[GroupedMatmulOp::offsets] == product_.inputs[GroupedMatmulOp::offsets];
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
  const Node& product_;
  std::vector<u8> used_;  // for each line
};

}  // namespace

std::vector<double> make_offsets(const Instance& instance, const Node& product, GroupSizes sizes,
                                 std::mt19937_64& random) {
  const bool masked = form_of(product) == Form::masked_rows;
  const std::int64_t entries = instance.shape(product.inputs[GroupedMatmulOp::offsets])[0];
  const std::int64_t extent = divided_extent(instance, product);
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

void poison_spare_lines(const Instance& instance, const Node& product) {
  const Poisoner poisoner(instance, product);
  if (form_of(product) == Form::packed_depth) {
    poisoner.poison_operand(GroupedMatmulOp::a, 1, 2);
    poisoner.poison_operand(GroupedMatmulOp::b, 0, 1);
  } else {
    poisoner.poison_operand(GroupedMatmulOp::a, 0, form_of(product) == Form::masked_rows ? 2 : 1);
  }
}

}  // namespace kiln::harness
