// The one definition of an op, from which graph files are read and written, and the problem's key is made.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "jit/graph/json_field.h"
#include "jit/graph/ops.h"
#include "jit/support/text.h"

namespace kiln {

// An entry of a file's "ops" while it is read, and what it may refer to in the rest of the file.
struct OpEntry {
  // The input that an attribute names.
  std::optional<Value> named(std::string_view key) const {
    const auto name = field.find(key);
    return name ? std::optional(lookup(*name)) : std::nullopt;
  }

  JsonField field;
  std::vector<Value> in;
  const std::vector<DeviceFunction>& functions;
  std::function<Value(const JsonField& name)> lookup;
  // The dtype of the output that stores the result at this position, if one does.
  std::function<std::optional<DType>(std::size_t result)> stored_dtype;

  // The attributes as the file gives them, which the shape rule has yet to check.
  Op op;
  std::vector<Size> shape = {};
  AttentionOptions attention = {};
};

// An empty text is left out. Pins and timings are stored under the key, so an attribute that is added to an
// op must have an empty one at its default.
struct Attribute {
  enum Presence { optional, required };

  std::string_view name;  // empty for what the shape rule infers, which only the key has
  std::function<std::string(const Op&)> key;
  std::function<std::string(const Op&)> write = {};  // as JSON
  std::function<void(OpEntry&, const JsonField&)> read = {};
  Presence presence = optional;
};

struct OpDefinition {
  std::string_view name;
  Op prototype;  // with every attribute at its default
  std::size_t operand_count = 0;
  std::string_view operands = {};  // for the error; empty where the shape rule counts them
  std::vector<Attribute> attributes = {};
  // The inputs that a file gives in attributes and not under "in", with their positions in Node::inputs.
  std::vector<std::pair<std::string_view, int>> named_inputs = {};
  // A bit for each input whose dtype says nothing about the precision of the result: lengths, scaled data.
  unsigned side_inputs = 0;
  // Calls the shape rule, which is a method of Graph, and gives its results.
  std::vector<Value> (*build)(Graph& graph, const OpEntry& entry) = nullptr;
  // Whether a file gives the result's "shape". The op does not hold it, since its symbols get renumbered.
  bool takes_shape = false;
  // The key lists this many inputs, absent or not, and then only up to the last that is present. So an input
  // that is added to an op leaves stored keys as they were.
  std::size_t keyed_inputs = SIZE_MAX;
};

// One function for each file of this folder.
std::vector<OpDefinition> pointwise_ops(), reduce_ops(), matmul_ops(), scaling_ops(), function_ops(),
    attention_ops(), score_ops(), view_ops();

const std::vector<OpDefinition>& op_definitions();
const OpDefinition& definition_of(const Op& op);

// A float as JSON.
std::string json_number(float value);

// An attribute that is one member of its op: a dtype, a flag, an integer or a list of integers.
template <class Kind, class Type>
Attribute attribute(std::string_view name, Type Kind::*member,
                    Attribute::Presence presence = Attribute::optional) {
  const auto text = [=](const Op& op, bool is_key) -> std::string {
    const Type& value = std::get<Kind>(op).*member;
    if constexpr (std::is_same_v<Type, DType>) {
      return is_key ? std::string(dtype_name(value)) : quote(dtype_name(value));
    } else if constexpr (std::is_same_v<Type, bool>) {
      return std::string(!value ? "" : is_key ? name : "true");
    } else if constexpr (std::is_integral_v<Type>) {
      return is_key ? fmt::format("{}={}", name, value) : std::to_string(value);
    } else {
      if (is_key) return fmt::format("{}={}", name, join(value, ","));
      return value.empty() && presence == Attribute::optional ? "" : "[" + join(value) + "]";
    }
  };
  return {name, [=](const Op& op) { return text(op, true); }, [=](const Op& op) { return text(op, false); },
          [=](OpEntry& entry, const JsonField& field) { field.read(std::get<Kind>(entry.op).*member); },
          presence};
}

// A member that is an enum, with these names in its order. Unless it is required, the first is its default.
template <class Kind, class Enum>
Attribute choice(std::string_view name, Enum Kind::*member, const std::vector<std::string_view>& names,
                 Attribute::Presence presence = Attribute::optional) {
  const auto key = [=](const Op& op) {
    const auto index = static_cast<std::size_t>(std::get<Kind>(op).*member);
    return std::string(index == 0 && presence == Attribute::optional ? "" : names.at(index));
  };
  return {name, key, [=](const Op& op) { return key(op).empty() ? "" : quote(key(op)); },
          [=](OpEntry& entry, const JsonField& field) {
            std::get<Kind>(entry.op).*member = static_cast<Enum>(field.choice(names));
          },
          presence};
}

}  // namespace kiln
