// Folds views into the addressing of operands.
#pragma once

#include <optional>
#include <vector>

#include "jit/fusion/group.h"

namespace kiln {

Operand operand_of(const Problem& problem, int tensor);

// The same elements in another shape. Nothing if that would join axes that do not lie together.
std::optional<Operand> reshaped(const Operand& source, const Shape& shape);

// A strided view's result, where its input lies as `source` does; and the reverse, which a slice has not.
std::optional<Operand> view_of(const Problem& problem, const Node& view, const Operand& source);
std::optional<Operand> source_of(const Problem& problem, const Node& view, const Operand& result);

// An input, or strided views of one that all fold.
std::optional<Operand> given_operand(const Problem& problem, ValueId value);

// The result of a concat or a gather, or the place of a scatter's updates, where its inputs lie as these do.
Operand indexed_view_of(const Problem& problem, const Node& view, const std::vector<Operand>& inputs);

// A concat of weights along N, if a GEMM can read them where they are.
std::optional<Operand> joined_weights(const Problem& problem, ValueId value, DType dtype);

}  // namespace kiln
