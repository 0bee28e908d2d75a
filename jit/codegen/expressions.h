// Renders pointwise ops as statements, for epilogues, row kernels and attention's functions alike. Values are
// numbered as they come, so equal chains of different graphs share a kernel, and no name of the user's
// reaches the source but a function's.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "jit/codegen/frame.h"

namespace kiln {

// The statements read their place from `at`, a Position in the frame.
class Expressions {
 public:
  // `nodes` are those that will be rendered, and `exact` the values that are wanted in i32. `column` is the
  // expression for an element's column.
  Expressions(const Problem& problem, Frame frame, std::string column, List<const Node*> nodes,
              std::set<ValueId> exact);

  // Names a value that the kernel has.
  void bind(ValueId value, std::string expression) { floats_[value] = std::move(expression); }
  // The same for one in memory. `load` turns the expression for a View into that for its element.
  void bind_load(const Placement& source, const std::string& view,
                 const std::function<std::string(std::string)>& load);
  // Has every later statement also give the derivative by this value.
  void differentiate_by(ValueId value) { slopes_[value] = "1.0f"; }

  // The statements that compute a node's result, each after `indent`.
  std::string render(const Node& node, std::string_view indent, bool may_be_unused = false);

  const std::string& in_f32(ValueId value) const { return floats_.at(value); }
  const std::string& in_i32(ValueId value) const { return integers_.at(value); }
  std::string slope(ValueId value) const { return slopes_.contains(value) ? slopes_.at(value) : "0.0f"; }

 private:
  std::string render_op(const Node& node, bool in_integers) const;
  std::string render_slope(const Node& node) const;

  const Problem& problem_;
  Frame frame_;
  std::string column_;
  std::set<ValueId> exact_;
  std::map<ValueId, std::string> floats_, integers_, slopes_;
  int count_ = 0;
};

}  // namespace kiln
