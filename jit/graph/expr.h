// Integer expressions over run-time variables: extents, strides, grids and workspace sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

// Constants are folded as an expression is built, and equality is structural.
class Expr {
 public:
  // The deepest evaluation stack that an expression may need.
  static constexpr int max_depth = 32;

  Expr(std::int64_t constant = 0);
  static Expr variable(int index);

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  friend Expr ceil_div(const Expr& a, const Expr& b);
  friend Expr min(const Expr& a, const Expr& b);
  friend Expr max(const Expr& a, const Expr& b);
  bool operator==(const Expr&) const = default;

  std::optional<std::int64_t> as_constant() const;
  std::optional<int> as_variable() const;
  // The variables that it reads, in ascending order.
  std::vector<int> variables() const;

  // This over `divisor`, if it is a product that has all of the divisor's factors.
  std::optional<Expr> exact_quotient(const Expr& divisor) const;
  // The number that it is written as a multiple of.
  std::int64_t coefficient() const;

  // Saturates instead of overflowing, so that a limit on the result catches it. Division by 0 gives 0.
  std::int64_t evaluate(std::span<const std::int64_t> values) const noexcept {
    if (terms_.size() > 1) return evaluate_terms(values);
    return terms_[0].op == Op::constant ? terms_[0].value : values[terms_[0].value];
  }
  // Replaces variable i by replacements[i].
  Expr substitute(std::span<const Expr> replacements) const;

  // For people: "ceil_div(m, 128) * 24". A variable without a name shows as $0, $1, ...
  std::string to_string(std::span<const std::string> names = {}) const;

  // For storage, in postfix: "$0 128 ceil_div 24 *". decode() gives nothing for any other text.
  std::string encode() const;
  static std::optional<Expr> decode(std::string_view text, int variable_count);

 private:
  enum class Op : std::uint8_t { constant, variable, add, multiply, ceil_div, min, max };
  struct Term {
    Op op;
    std::int64_t value;
    bool operator==(const Term&) const = default;
  };

  static std::int64_t apply(Op op, std::int64_t a, std::int64_t b) noexcept;
  static Expr combine(Op op, const Expr& a, const Expr& b);
  std::int64_t evaluate_terms(std::span<const std::int64_t> values) const noexcept;
  int depth() const;
  std::vector<Expr> factors() const;

  std::vector<Term> terms_;  // in postfix order
};

using Shape = std::vector<Expr>;

Expr element_count(std::span<const Expr> shape);
std::vector<Expr> row_major_strides(std::span<const Expr> shape);

}  // namespace kiln
