// Validating and renaming variants.
#include "jit/launch/tables.h"

#include <algorithm>

#include "jit/vendor/cublaslt/library.h"
#include "test/jit/launch/sample.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

TEST_CASE("tables that a launch could not follow are refused") {
  CHECK_NOTHROW(validate(sample_variant(), 1));
  const auto refuses = [](std::string_view words, void (*change)(Step&)) {
    Variant variant = sample_variant();
    change(variant.steps[0]);
    check_rejects(ErrorCode::internal, words, [&] { validate(variant, 1); });
  };
  refuses("names no kernel", [](Step& step) { step.kernel = 1; });
  refuses("names no kernel", [](Step& step) { step.kernel = -1; });
  refuses("a struct of another size", [](Step& step) { step.vendor = &cublaslt::vendor; });
  refuses("struct's size", [](Step& step) { step.table.bytes = max_param_bytes + 1; });
  refuses("launch shape", [](Step& step) { step.shape.threads = 0; });
  refuses("names no variable", [](Step& step) { step.shape.grid[2] = Expr::variable(2); });
  refuses("alpha lies outside", [](Step& step) { step.table.slots[6].offset = 384; });
  refuses("c lies outside", [](Step& step) { step.table.slots[2].offset = -8; });
  refuses("c is misaligned", [](Step& step) { step.table.slots[2].offset = 300; });
  refuses("m overlaps", [](Step& step) { step.table.slots[5].offset = 276; });
  refuses("m is of an unknown kind", [](Step& step) { step.table.slots[5].kind = static_cast<SlotKind>(9); });
  refuses("c names no tensor", [](Step& step) { step.table.slots[2].location.tensor = 3; });
  refuses("alpha is not a constant", [](Step& step) { step.table.slots[6].value = Expr::variable(0); });
  refuses("a is not a valid tensor map", [](Step& step) { step.table.slots[0].map.box[1] = 257; });
  refuses("a is not a valid tensor map", [](Step& step) { step.table.slots[0].map.swizzle_bytes = 64; });
  refuses("a is not a valid tensor map", [](Step& step) { step.table.slots[0].map = {}; });
}

TEST_CASE("renaming folds fixed strides, and leaves each slot in the groups of what it still reads") {
  const std::vector<Expr> variables{Expr::variable(2), 64};
  const Variant variant = rename(sample_variant(), variables, 3, std::vector{3, 0, 1}, 4);
  validate(variant, 1);
  const std::vector<Slot>& slots = variant.steps[0].table.slots;
  CHECK(slots[0].location.tensor == 3);
  CHECK(slots[0].map.byte_strides[0].as_constant() == 128);
  CHECK(slots[3].location.tensor == Location::workspace);

  std::vector<VariableSet> groups(slots.size());
  std::transform(slots.begin(), slots.end(), groups.begin(), [](auto& slot) { return variables_of(slot); });
  CHECK(groups == std::vector<VariableSet>{4, 0, 0, 4, 0, 4, 0});
  CHECK(variables_of(variant.steps[0].shape) == 4);
}

}  // namespace
}  // namespace kiln
