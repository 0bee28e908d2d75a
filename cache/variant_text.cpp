// The stored form of a variant. One description of its fields drives both writing and reading.
#include "cache/variant_text.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <span>

#include "jit/graph/problem.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

// In the order of their enums. The words are stored, so the enums are free to change.
constexpr std::array<std::string_view, 1> step_kinds{"cubin"};
constexpr std::array<std::string_view, 5> slot_kinds{"address", "tensor_map", "size", "stride", "scalar"};

constexpr int max_map_rank = 5;
constexpr int max_int = std::numeric_limits<int>::max();
constexpr std::int64_t min_long = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t max_long = std::numeric_limits<std::int64_t>::max();

// A number is its digits and a comma. Text is its length as a number, its bytes and a comma.
class Writer {
 public:
  void number(std::int64_t value, std::int64_t /*least*/, std::int64_t /*most*/, const char* /*what*/) {
    put(std::to_string(value));
  }
  void text(std::string_view value) {
    put(std::to_string(value.size()));
    put(value);
  }
  void expr(const Expr& value, int /*variable_count*/) { text(value.encode()); }
  void kind(auto value, std::span<const std::string_view> names, const char* /*what*/) {
    text(names[static_cast<std::size_t>(value)]);
  }
  void list(const auto& items, const auto& describe_item) {
    put(std::to_string(items.size()));
    for (const auto& item : items) describe_item(item);
  }
  void require(bool /*holds*/, const char* /*what*/) {}

  std::string written;

 private:
  void put(std::string_view field) { written.append(field).push_back(','); }
};

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  template <class Number>
  void number(Number& value, std::int64_t least, std::int64_t most, const char* what) {
    std::int64_t parsed = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), parsed);
    require(error == std::errc() && least <= parsed && parsed <= most, what);
    take(end - rest_.data());
    value = static_cast<Number>(parsed);
  }
  void text(std::string& value) { value = take(length()); }
  void expr(Expr& value, int variable_count) {
    auto decoded = Expr::decode(take(length()), variable_count);
    require(decoded.has_value(), "expression");
    value = std::move(*decoded);
  }
  template <class Kind>
  void kind(Kind& value, std::span<const std::string_view> names, const char* what) {
    const auto found = std::find(names.begin(), names.end(), take(length()));
    if (found == names.end()) fail(ErrorCode::storage, "its table has a {} of unknown kind", what);
    value = static_cast<Kind>(found - names.begin());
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
    number(value, 0, std::ssize(rest_), "length");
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
  io.number(map.element_bytes, 1, 4, "element size");
  io.list(map.extents, describe_expr);
  io.list(map.byte_strides, describe_expr);
  io.list(map.box, [&](auto& extent) { io.number(extent, 1, 256, "box"); });
  io.number(map.swizzle_bytes, 0, 128, "swizzle");
  io.number(map.l2_promotion_bytes, 0, 256, "L2 promotion");
  const std::size_t rank = map.extents.size();
  io.require(rank <= max_map_rank && map.box.size() == rank && map.byte_strides.size() + 1 == rank, "rank");
}

void describe_slot(auto& io, auto& slot, int table_bytes, const Variant& variant) {
  io.kind(slot.kind, slot_kinds, "slot");
  io.text(slot.name);
  io.number(slot.offset, 0, table_bytes - slot_bytes(slot.kind), "offset");
  if (slot.kind == SlotKind::address || slot.kind == SlotKind::tensor_map) {
    io.number(slot.location.tensor, Location::workspace, variant.tensor_count - 1, "tensor");
    io.expr(slot.location.byte_offset, variant.variable_count);
  } else {
    io.expr(slot.value, slot.kind == SlotKind::scalar ? 0 : variant.variable_count);
  }
  if (slot.kind == SlotKind::tensor_map) describe_map(io, slot.map, variant.variable_count);
}

void describe_step(auto& io, auto& step, int kernel_count, const Variant& variant) {
  io.kind(step.kind, step_kinds, "step");
  io.number(step.kernel, 0, kernel_count - 1, "kernel");
  io.number(step.table.bytes, 0, max_param_bytes, "size");
  io.list(step.table.slots, [&](auto& slot) { describe_slot(io, slot, step.table.bytes, variant); });
  for (auto& extent : step.shape.grid) io.expr(extent, variant.variable_count);
  io.number(step.shape.threads, 0, 1024, "block");
  io.number(step.shape.cluster, 1, max_int, "cluster");
  io.number(step.shape.shared_bytes, 0, max_int, "shared memory size");
  io.number(step.shape.dependent, 0, 1, "flag");
}

void describe_variant(auto& io, auto& variant, int kernel_count) {
  io.text(variant.name);
  io.number(variant.tensor_count, 0, max_tensors, "tensor count");
  io.number(variant.variable_count, 0, max_variables, "variable count");
  io.list(variant.steps, [&](auto& step) { describe_step(io, step, kernel_count, variant); });
  io.expr(variant.workspace_bytes, variant.variable_count);
  io.list(variant.limits, [&](auto& limit) {
    io.text(limit.what);
    io.expr(limit.value, variant.variable_count);
    io.number(limit.least, min_long, max_long, "limit");
    io.number(limit.most, min_long, max_long, "limit");
  });
}

}  // namespace

std::string encode_variant(const Variant& variant) {
  Writer writer;
  describe_variant(writer, variant, max_int);
  return std::move(writer.written);
}

Variant decode_variant(std::string_view text, int kernel_count) {
  Reader reader(text);
  Variant variant;
  describe_variant(reader, variant, kernel_count);
  Reader::require(reader.finished(), "length");
  return variant;
}

}  // namespace kiln
