// An expression made quick to evaluate on the way to a launch.
#pragma once

#include <cstdint>
#include <span>

#include "jit/graph/expr.h"

namespace kiln {

// The value of each variable.
using Values = std::span<const std::int64_t>;

// Most expressions are a constant or one variable, which it holds itself: a visit to each one's terms on the
// heap would cost more than the arithmetic. The expression must outlive it.
class Formula {
 public:
  Formula() = default;
  explicit Formula(const Expr& expr)
      : constant_(expr.as_constant().value_or(0)),
        variable_(expr.as_variable().value_or(-1)),
        compound_(expr.as_constant() || expr.as_variable() ? nullptr : &expr) {}

  std::int64_t operator()(Values values) const {
    if (compound_ != nullptr) return compound_->evaluate(values);
    return variable_ >= 0 ? values[variable_] : constant_;
  }

 private:
  std::int64_t constant_ = 0;
  int variable_ = -1;
  const Expr* compound_ = nullptr;
};

}  // namespace kiln
