// How a graph file spells each op.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "jit/graph/json_field.h"
#include "kiln/graph.h"

namespace kiln {

// An entry of "ops", and what it may refer to in the rest of the file.
struct OpEntry {
  JsonField field;
  std::vector<Value> in;
  const std::vector<DeviceFunction>& functions;
  // The value that an attribute names.
  std::function<Value(const JsonField& name)> lookup;
  // The dtype of the output that stores the result at this position, if one does.
  std::function<std::optional<DType>(std::size_t result)> stored_dtype;
};

struct OpForm {
  std::string_view name;
  std::size_t operand_count;  // 0 where the builder counts them
  std::string_view operands;  // for the error
  std::vector<std::string_view> attributes;
  // Reads the attributes, makes the call on the builder, and gives its results.
  std::vector<Value> (*build)(Graph& graph, const OpEntry& op);
};

// Refuses a name that is no op's.
const OpForm& op_form(const JsonField& name);

}  // namespace kiln
