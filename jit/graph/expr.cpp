// Building, evaluating and printing integer expressions.
#include "jit/graph/expr.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <array>
#include <limits>

#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

// In the order of Expr::Op.
constexpr std::array<std::string_view, 7> op_names{"", "$", "+", "*", "ceil_div", "min", "max"};

template <class T>
T pop(std::vector<T>& stack) {
  T top = std::move(stack.back());
  stack.pop_back();
  return top;
}

}  // namespace

Expr::Expr(std::int64_t constant) : terms_{{Op::constant, constant}} {}

Expr Expr::variable(int index) {
  Expr expr;
  expr.terms_[0] = {Op::variable, index};
  return expr;
}

std::int64_t Expr::apply(Op op, std::int64_t a, std::int64_t b) noexcept {
  constexpr std::int64_t saturated = std::numeric_limits<std::int64_t>::max();
  std::int64_t result = 0;
  switch (op) {
    case Op::add: return __builtin_add_overflow(a, b, &result) ? saturated : result;
    case Op::multiply: return __builtin_mul_overflow(a, b, &result) ? saturated : result;
    case Op::ceil_div: return b <= 0 ? 0 : a == saturated ? saturated : kiln::ceil_div(a, b);
    case Op::min: return std::min(a, b);
    default: return std::max(a, b);
  }
}

Expr Expr::combine(Op op, const Expr& a, const Expr& b) {
  const auto left = a.as_constant();
  const auto right = b.as_constant();
  if (left && right) return apply(op, *left, *right);
  // Constants go to the right and join there, so that equal sizes are equal expressions.
  if (left && op != Op::ceil_div) return combine(op, b, a);
  if (op == Op::multiply && right == 0) return 0;
  if (right == (op == Op::add ? 0 : 1) && op != Op::min && op != Op::max) return a;

  Expr result = a;
  const std::size_t size = a.terms_.size();
  if (right && op != Op::ceil_div && a.terms_.back().op == op && a.terms_[size - 2].op == Op::constant) {
    result.terms_[size - 2].value = apply(op, a.terms_[size - 2].value, *right);
    return result;
  }
  result.terms_.insert(result.terms_.end(), b.terms_.begin(), b.terms_.end());
  result.terms_.push_back({op, 0});
  expect(result.depth() <= max_depth, "a size expression fits its evaluation stack");
  return result;
}

Expr operator+(const Expr& a, const Expr& b) { return Expr::combine(Expr::Op::add, a, b); }
Expr operator*(const Expr& a, const Expr& b) { return Expr::combine(Expr::Op::multiply, a, b); }
Expr ceil_div(const Expr& a, const Expr& b) { return Expr::combine(Expr::Op::ceil_div, a, b); }
Expr min(const Expr& a, const Expr& b) { return Expr::combine(Expr::Op::min, a, b); }
Expr max(const Expr& a, const Expr& b) { return Expr::combine(Expr::Op::max, a, b); }

int Expr::depth() const {
  int height = 0;
  int deepest = 0;
  for (const Term& term : terms_) {
    height += term.op == Op::constant || term.op == Op::variable ? 1 : -1;
    deepest = std::max(deepest, height);
  }
  return deepest;
}

std::optional<std::int64_t> Expr::as_constant() const {
  if (terms_.back().op != Op::constant) return std::nullopt;
  return terms_.back().value;
}

std::optional<int> Expr::as_variable() const {
  if (terms_.back().op != Op::variable) return std::nullopt;
  return static_cast<int>(terms_.back().value);
}

std::vector<int> Expr::variables() const {
  std::vector<int> used;
  for (const Term& term : terms_) {
    if (term.op == Op::variable) used.push_back(static_cast<int>(term.value));
  }
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  return used;
}

std::vector<Expr> Expr::factors() const {
  if (terms_.back().op != Op::multiply) return {*this};
  auto right = terms_.end() - 1;
  for (int missing = 1; missing > 0;) missing += (--right)->op <= Op::variable ? -1 : 1;
  Expr a, b;
  a.terms_.assign(terms_.begin(), right);
  b.terms_.assign(right, terms_.end() - 1);
  std::vector<Expr> all = a.factors();
  for (Expr& factor : b.factors()) all.push_back(std::move(factor));
  return all;
}

std::int64_t Expr::coefficient() const {
  std::int64_t product = 1;
  for (const Expr& factor : factors())
    product = apply(Op::multiply, product, factor.as_constant().value_or(1));
  return product;
}

std::optional<Expr> Expr::exact_quotient(const Expr& divisor) const {
  if (divisor.coefficient() <= 0 || coefficient() % divisor.coefficient() != 0) return std::nullopt;
  std::vector<Expr> left = factors();
  for (const Expr& factor : divisor.factors()) {
    if (factor.as_constant()) continue;
    const auto found = std::find(left.begin(), left.end(), factor);
    if (found == left.end()) return std::nullopt;
    left.erase(found);
  }
  std::erase_if(left, [](const Expr& factor) { return factor.as_constant().has_value(); });
  return element_count(left) * (coefficient() / divisor.coefficient());
}

std::int64_t Expr::evaluate_terms(std::span<const std::int64_t> values) const noexcept {
  const auto is_leaf = [](const Term* term) { return term->op <= Op::variable; };
  const auto read = [&](const Term* term) {
    return term->op == Op::constant ? term->value : values[term->value];
  };
  std::array<std::int64_t, max_depth> below;
  std::size_t height = 0;
  std::int64_t top = read(terms_.data());
  for (const Term *term = terms_.data() + 1, *end = terms_.data() + terms_.size(); term != end; ++term) {
    std::int64_t right = top;
    if (!is_leaf(term)) {
      top = below[--height];
    } else if (!is_leaf(term + 1)) {
      right = read(term++);  // most operands are used at once, and need no stack
    } else {
      below[height++] = top;
      top = read(term);
      continue;
    }
    top = apply(term->op, top, right);
  }
  return top;
}

Expr Expr::substitute(std::span<const Expr> replacements) const {
  std::vector<Expr> stack;
  for (const Term& term : terms_) {
    if (term.op == Op::constant || term.op == Op::variable) {
      stack.push_back(term.op == Op::constant ? Expr(term.value) : replacements[term.value]);
    } else {
      const Expr right = pop(stack);
      stack.back() = combine(term.op, stack.back(), right);
    }
  }
  return stack.back();
}

std::string Expr::to_string(std::span<const std::string> names) const {
  struct Printed {
    std::string text;
    bool is_sum;
    std::string factor() const { return is_sum ? "(" + text + ")" : text; }
  };
  std::vector<Printed> stack;
  for (const Term& term : terms_) {
    const std::string_view name = op_names[static_cast<std::size_t>(term.op)];
    if (term.op == Op::constant || term.op == Op::variable) {
      const bool named = term.op == Op::variable && term.value < std::ssize(names);
      stack.push_back({named ? names[term.value] : fmt::format("{}{}", name, term.value), false});
      continue;
    }
    const Printed right = pop(stack);
    Printed& left = stack.back();
    if (term.op == Op::add) {
      left = {left.text + " + " + right.text, true};
    } else if (term.op == Op::multiply) {
      left = {left.factor() + " * " + right.factor(), false};
    } else {
      left = {fmt::format("{}({}, {})", name, left.text, right.text), false};
    }
  }
  return stack.back().text;
}

std::string Expr::encode() const {
  return join(terms_, " ", [](const Term& term) {
    const std::string name(op_names[static_cast<std::size_t>(term.op)]);
    return term.op == Op::constant || term.op == Op::variable ? name + std::to_string(term.value) : name;
  });
}

std::optional<Expr> Expr::decode(std::string_view text, int variable_count) {
  Expr expr;
  expr.terms_.clear();
  int height = 0;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(text.size(), word.size() + 1));
    const auto name = std::find(op_names.begin() + 2, op_names.end(), word);
    if (name != op_names.end()) {
      if (--height < 1) return std::nullopt;
      expr.terms_.push_back({static_cast<Op>(name - op_names.begin()), 0});
      continue;
    }
    const bool is_variable = word.starts_with('$');
    std::int64_t number = 0;
    if (!llvm::to_integer(word.substr(is_variable ? 1 : 0), number, 10) || ++height > max_depth)
      return std::nullopt;
    if (is_variable && (number < 0 || number >= variable_count)) return std::nullopt;
    expr.terms_.push_back({is_variable ? Op::variable : Op::constant, number});
  }
  if (height != 1) return std::nullopt;
  return expr;
}

Expr element_count(std::span<const Expr> shape) {
  Expr count = 1;
  for (const Expr& extent : shape) count = count * extent;
  return count;
}

std::vector<Expr> row_major_strides(std::span<const Expr> shape) {
  std::vector<Expr> strides;
  strides.reserve(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    strides.push_back(element_count(shape.subspan(axis + 1)));
  }
  return strides;
}

}  // namespace kiln
