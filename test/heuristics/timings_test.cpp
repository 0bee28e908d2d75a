// When timings overrule the rule.
#include "heuristics/timings.h"

#include <doctest/doctest.h>

#include <cmath>

namespace kiln {

TEST_CASE("a plan wins only by beating the rule's first choice at the same sizes") {
  using Names = std::vector<std::string>;
  const auto order = [](const std::vector<Measured>& timings) {
    return order_by_timings({"a", "b", "c"}, timings);
  };
  CHECK(order({}) == Names{"a", "b", "c"});
  CHECK(order({{"b", "8", 2}, {"c", "8", 1}}) == Names{"a", "b", "c"});
  CHECK(order({{"a", "8", 2}, {"c", "7", 1}}) == Names{"a", "b", "c"});
  CHECK(order({{"a", "8", 2}, {"c", "8", 1}, {"a", "7", 0.5}}) == Names{"c", "a", "b"});
  CHECK(order({{"a", "8", 2}, {"c", "8", 1}, {"a", "7", 2}, {"b", "7", 1}}) == Names{"b", "a", "c"});
  CHECK(order({{"a", "8", 100}, {"c", "8", 99.5}}) == Names{"a", "c", "b"});
  CHECK(order({{"vendor", "8", 2}, {"b", "8", 2}, {"a", "8", 2}}) == Names{"a", "b", "vendor", "c"});
  CHECK(order({{"a", "8", HUGE_VAL}, {"c", "8", 1}}) == Names{"c", "b"});
  CHECK(order({{"a", "8", HUGE_VAL}}) == Names{"b", "c"});
  CHECK(order({{"c", "8", HUGE_VAL}, {"a", "7", 2}, {"c", "7", 1}}) == Names{"a", "b"});
}

}  // namespace kiln
