// The list of ops, and what derives from an op's definition.
#include "jit/graph/ops/definition.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace kiln {

const std::vector<OpDefinition>& op_definitions() {
  static const std::vector<OpDefinition> all = [] {
    std::vector<OpDefinition> list;
    for (const auto family : {matmul_ops, scaling_ops, function_ops, reduce_ops, attention_ops, score_ops,
                              view_ops, pointwise_ops}) {
      for (OpDefinition& definition : family()) list.push_back(std::move(definition));
    }
    return list;
  }();
  return all;
}

const OpDefinition& definition_of(const Op& op) {
  const std::vector<OpDefinition>& all = op_definitions();
  const auto* pointwise = std::get_if<PointwiseOp>(&op);
  const auto found = std::find_if(all.begin(), all.end(), [&](const OpDefinition& each) {
    return each.prototype.index() == op.index() &&
           (pointwise == nullptr || pointwise->kind == std::get<PointwiseOp>(each.prototype).kind);
  });
  expect(found != all.end(), "every op has a definition");
  return *found;
}

std::string_view op_name(const Op& op) { return definition_of(op).name; }

std::string op_text(const Op& op) {
  const OpDefinition& definition = definition_of(op);
  std::string text(definition.name);
  for (const Attribute& attribute : definition.attributes) {
    if (const std::string key = attribute.key(op); !key.empty()) text.append(" ").append(key);
  }
  return text;
}

// Numbers are read as doubles and then rounded, so the shortest form must survive both steps.
std::string json_number(float value) {
  if (value == 0 && std::signbit(value)) return "-0.0";
  const std::string shortest = fmt::format("{}", value);
  double read = 0;
  std::from_chars(shortest.data(), shortest.data() + shortest.size(), read);
  return static_cast<float>(read) == value ? shortest : fmt::format("{}", static_cast<double>(value));
}

}  // namespace kiln
