// Integer expressions.
#include "jit/graph/expr.h"

#include <doctest/doctest.h>

#include <array>
#include <limits>

namespace kiln {
namespace {

TEST_CASE("constants fold, so equal sizes are equal expressions") {
  const Expr m = Expr::variable(0);
  CHECK(2 * m * 3 == m * 6);
  CHECK(m * 1 + 0 == m);
  CHECK((m * 0).as_constant() == 0);
  CHECK(ceil_div(m, 1).as_variable() == 0);
  CHECK(row_major_strides(Shape{5, m, 4}) == std::vector<Expr>{m * 4, 4, 1});
}

TEST_CASE("an expression evaluates, prints, substitutes and is stored") {
  const Expr tiles = min(ceil_div(Expr::variable(0), 128) * (Expr::variable(2) + 1), 132);
  CHECK(tiles.evaluate(std::array<std::int64_t, 3>{129, 0, 2}) == 6);
  CHECK(tiles.variables() == std::vector{0, 2});
  CHECK(tiles.to_string(std::array<std::string, 1>{"m"}) == "min(ceil_div(m, 128) * ($2 + 1), 132)");
  CHECK(tiles.substitute(Shape{12800, 0, 1}) == 132);
  CHECK(Expr::decode(tiles.encode(), 3) == tiles);
  for (const char* text : {"", "+", "1 2", "1 +", "$3", "$-1", "1x", "1  2 +"})
    CHECK_FALSE(Expr::decode(text, 3));
}

TEST_CASE("evaluation saturates, and survives division by 0") {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  const Expr x = Expr::variable(0);
  CHECK(ceil_div(x * x + 1, 8).evaluate(std::array{most / 2}) == most);
  CHECK(ceil_div(7, x).evaluate(std::array<std::int64_t, 1>{0}) == 0);
}

}  // namespace
}  // namespace kiln
