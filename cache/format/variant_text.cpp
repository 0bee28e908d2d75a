// The stored form of a variant. One description of its fields drives both writing and reading.
#include "cache/format/variant_text.h"

#include <algorithm>
#include <charconv>

#include "jit/engines/engine.h"
#include "jit/graph/problem.h"
#include "jit/launch/tables.h"
#include "jit/launch/vendor.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

// A number is its digits and a comma. Text is its length as a number, its bytes and a comma.
class Writer {
 public:
  void number(std::int64_t value) { put(std::to_string(value)); }
  void count(int value, int /*most*/) { number(value); }
  void text(std::string_view value) {
    put(std::to_string(value.size()));
    put(value);
  }
  void expr(const Expr& value, int /*variable_count*/) { text(value.encode()); }
  // A box's extent is never 0, so 0 announces an expression.
  void box_extent(const Expr& value, int variable_count) {
    number(value.as_constant().value_or(0));
    if (value.as_constant().value_or(0) == 0) expr(value, variable_count);
  }
  void kind(SlotKind value) { text(slot_kinds[static_cast<std::size_t>(value)]); }
  void vendor(const Vendor* value) { text(value != nullptr ? value->name : "cubin"); }
  void list(const auto& items, const auto& describe_item) {
    put(std::to_string(items.size()));
    for (const auto& item : items) describe_item(item);
  }

  std::string written;

 private:
  void put(std::string_view field) { written.append(field).push_back(','); }
};

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  template <class Number>
  void number(Number& value) {
    std::int64_t parsed = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), parsed);
    value = static_cast<Number>(parsed);
    require(error == std::errc() && static_cast<std::int64_t>(value) == parsed, "number");
    take(end - rest_.data());
  }
  void count(int& value, int most) {
    number(value);
    require(value >= 0 && value <= most, "count");
  }
  void text(std::string& value) { value = take(length()); }
  void expr(Expr& value, int variable_count) {
    auto decoded = Expr::decode(take(length()), variable_count);
    require(decoded.has_value(), "expression");
    value = std::move(*decoded);
  }
  void box_extent(Expr& value, int variable_count) {
    int fixed = 0;
    number(fixed);
    value = fixed;
    if (fixed == 0) expr(value, variable_count);
  }
  void kind(SlotKind& value) {
    const auto* found = std::find(slot_kinds.begin(), slot_kinds.end(), take(length()));
    if (found == slot_kinds.end()) fail(ErrorCode::storage, "its table has a slot of unknown kind");
    value = static_cast<SlotKind>(found - slot_kinds.begin());
  }
  void vendor(const Vendor*& value) {
    const std::string_view name = take(length());
    for (const Engine* engine : all_engines()) {
      if (engine->vendor != nullptr && engine->vendor->name == name) value = engine->vendor;
    }
    if (value == nullptr && name != "cubin") fail(ErrorCode::storage, "its table has a step of unknown kind");
  }
  void list(auto& items, const auto& describe_item) {
    for (std::size_t left = length(); left > 0; --left) describe_item(items.emplace_back());
  }
  static void require(bool holds, const char* what) {
    if (!holds) fail(ErrorCode::storage, "its table has a bad {}", what);
  }

  bool finished() const { return rest_.empty(); }

 private:
  std::size_t length() {
    std::size_t value = 0;
    number(value);
    require(value <= rest_.size(), "length");
    return value;
  }
  std::string_view take(std::size_t bytes) {
    require(bytes < rest_.size() && rest_[bytes] == ',', "length");
    const std::string_view field = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes + 1);
    return field;
  }

  std::string_view rest_;
};

void describe_map(auto& io, auto& map, int variable_count) {
  const auto describe_expr = [&](auto& value) { io.expr(value, variable_count); };
  io.number(map.element_bytes);
  io.list(map.extents, describe_expr);
  io.list(map.byte_strides, describe_expr);
  io.list(map.box, [&](auto& extent) { io.box_extent(extent, variable_count); });
  io.number(map.swizzle_bytes);
  io.number(map.l2_promotion_bytes);
}

void describe_slot(auto& io, auto& slot, int variable_count) {
  io.kind(slot.kind);
  io.text(slot.name);
  io.number(slot.offset);
  if (has_location(slot.kind)) {
    io.number(slot.location.tensor);
    io.expr(slot.location.byte_offset, variable_count);
  } else {
    io.expr(slot.value, variable_count);
  }
  if (slot.kind == SlotKind::tensor_map) describe_map(io, slot.map, variable_count);
}

void describe_step(auto& io, auto& step, int variable_count) {
  io.vendor(step.vendor);
  io.number(step.kernel);
  io.number(step.table.bytes);
  io.list(step.table.slots, [&](auto& slot) { describe_slot(io, slot, variable_count); });
  for (auto& extent : step.shape.grid) io.expr(extent, variable_count);
  io.number(step.shape.threads);
  io.number(step.shape.cluster);
  io.number(step.shape.shared_bytes);
  io.number(step.shape.dependent);
}

void describe_variant(auto& io, auto& variant) {
  io.text(variant.name);
  io.count(variant.tensor_count, max_tensors);
  io.count(variant.variable_count, max_variables);
  io.list(variant.steps, [&](auto& step) { describe_step(io, step, variant.variable_count); });
  io.expr(variant.workspace_bytes, variant.variable_count);
  io.list(variant.limits, [&](auto& limit) {
    io.text(limit.what);
    io.expr(limit.value, variant.variable_count);
    io.number(limit.least);
    io.number(limit.most);
  });
}

}  // namespace

std::string encode_variant(const Variant& variant) {
  Writer writer;
  describe_variant(writer, variant);
  return std::move(writer.written);
}

Variant decode_variant(std::string_view text, int kernel_count) {
  Reader reader(text);
  Variant variant;
  describe_variant(reader, variant);
  Reader::require(reader.finished(), "length");
  try {
    validate(variant, kernel_count);
  } catch (const Error& error) {
    fail(ErrorCode::storage, "{}", error.what());
  }
  return variant;
}

}  // namespace kiln
