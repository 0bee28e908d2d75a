// When timings overrule the rule.
#include "heuristics/timings.h"

#include <doctest/doctest.h>

#include <cmath>

namespace kiln {

TEST_CASE("a plan wins only by beating the rule's first choice at the same sizes") {
  using Plans = std::vector<PlanSpec>;
  const auto plan = PlanSpec::parse;
  const PlanSpec a = plan("reduce[parts=3]"), b = plan("reduce[parts=2]"), c = plan("reduce"),
                 vendor = plan("cublaslt");
  const auto order = [&](const std::vector<Measured>& timings) {
    return order_by_timings({a, b, c}, timings);
  };
  CHECK(order({}) == Plans{a, b, c});
  CHECK(order({{b, "8", 2}, {c, "8", 1}}) == Plans{a, b, c});
  CHECK(order({{a, "8", 2}, {c, "7", 1}}) == Plans{a, b, c});
  CHECK(order({{a, "8", 2}, {c, "8", 1}, {a, "7", 0.5}}) == Plans{c, a, b});
  CHECK(order({{a, "8", 2}, {c, "8", 1}, {a, "7", 2}, {b, "7", 1}}) == Plans{b, a, c});
  CHECK(order({{a, "8", 100}, {c, "8", 99.5}}) == Plans{a, c, b});
  CHECK(order({{vendor, "8", 2}, {b, "8", 2}, {a, "8", 2}}) == Plans{a, b, vendor, c});
  CHECK(order({{a, "8", HUGE_VAL}, {c, "8", 1}}) == Plans{c, b});
  CHECK(order({{a, "8", HUGE_VAL}}) == Plans{b, c});
  CHECK(order({{c, "8", HUGE_VAL}, {a, "7", 2}, {c, "7", 1}}) == Plans{a, b});
}

}  // namespace kiln
