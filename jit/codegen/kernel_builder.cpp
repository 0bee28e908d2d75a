// Lays out a kernel's parameters, and renders its source.
#include "jit/codegen/kernel_builder.h"

#include <algorithm>
#include <bit>

#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln {

KernelBuilder KernelBuilder::single_pass(std::string_view header, std::string_view kernel, const Expr& blocks,
                                         int threads) {
  KernelBuilder builder(header, kernel);
  builder.shape = {.grid = {blocks, 1, 1}, .threads = threads, .dependent = true};
  builder.is_single_pass_ = true;
  return builder;
}

std::string KernelBuilder::declare(std::string type, Slot slot) {
  std::string access = "params." + slot.name;
  fields_.push_back({std::move(type), std::move(slot)});
  return access;
}

std::string KernelBuilder::address(std::string_view name, DType dtype, const Location& location) {
  return declare(fmt::format("{}*", device_type(dtype)), {SlotKind::address, std::string(name), 0, location});
}

std::string KernelBuilder::tensor_map(std::string_view name, const Location& location,
                                      TensorMapRecipe recipe) {
  return declare("TensorMap", {SlotKind::tensor_map, std::string(name), 0, location, 0, std::move(recipe)});
}

std::string KernelBuilder::size(std::string_view name, const Expr& value) {
  return declare("i32", {SlotKind::size, std::string(name), 0, Location(), value});
}

std::string KernelBuilder::stride(std::string_view name, const Expr& value) {
  return declare("i64", {SlotKind::stride, std::string(name), 0, Location(), value});
}

std::string KernelBuilder::scalar(std::string_view name, float value) {
  return declare("f32",
                 {SlotKind::scalar, std::string(name), 0, Location(), std::bit_cast<std::uint32_t>(value)});
}

std::string KernelBuilder::stride_or_literal(std::string_view name, const Expr& value) {
  return value == 0 || value == 1 ? value.to_string() : stride(name, value);
}

void KernelBuilder::constant(std::string_view name, int value) {
  member(fmt::format("static constexpr int {} = {};", name, value));
}

void KernelBuilder::constants(List<std::pair<std::string_view, int>> settings) {
  for (const auto& [name, value] : settings) constant(name, value);
}

void KernelBuilder::flag(std::string_view name, bool value) {
  member(fmt::format("static constexpr bool {} = {};", name, value));
}

void KernelBuilder::type(std::string_view name, std::string_view spelling) {
  member(fmt::format("using {} = {};", name, spelling));
}

void KernelBuilder::member(std::string_view code) {
  members_ += "  ";
  for (const char letter : code) members_ += letter == '\n' ? std::string("\n  ") : std::string(1, letter);
  members_ += '\n';
}

void KernelBuilder::preamble(std::string_view code) {
  if (preamble_.find(code) == std::string::npos) preamble_ += fmt::format("{}\n", code);
}

std::string KernelBuilder::entry() const {
  const std::size_t first = header_.rfind('/') + 1;
  return "kiln_" + header_.substr(first, header_.rfind('.') - first);
}

// Every field is aligned to its size, so with the widest first there are no holes.
std::vector<KernelBuilder::Field> KernelBuilder::laid_out() const {
  std::vector<Field> fields = fields_;
  std::stable_sort(fields.begin(), fields.end(), [](const Field& a, const Field& b) {
    return slot_bytes(a.slot.kind) > slot_bytes(b.slot.kind);
  });
  int offset = 0;
  for (Field& field : fields) {
    field.slot.offset = offset;
    offset += slot_bytes(field.slot.kind);
  }
  return fields;
}

ParamTable KernelBuilder::table() const {
  ParamTable table;
  for (Field& field : laid_out()) table.slots.push_back(std::move(field.slot));
  const Slot& last = table.slots.back();
  table.bytes =
      static_cast<int>(round_up(last.offset + slot_bytes(last.kind), slot_bytes(table.slots.front().kind)));
  if (table.bytes > max_param_bytes) {
    fail(ErrorCode::unsupported,
         "one kernel would need {} bytes of parameters, and the limit is {}; split the graph", table.bytes,
         max_param_bytes);
  }
  return table;
}

std::string KernelBuilder::source() const {
  std::string fields;
  std::string checks;
  for (const auto& [type, slot] : laid_out()) {
    fields += fmt::format("  {} {};\n", type, slot.name);
    checks += fmt::format("KILN_SLOT({}, {}, {});\n", slot.name, slot.offset, slot_bytes(slot.kind));
  }
  return fmt::format(R"(#include "{header}"

namespace kiln {{

struct Params {{
{fields}}};
#define KILN_SLOT(field, offset, bytes) \
  static_assert(__INTADDR__(&((Params*)0)->field) == offset && sizeof(Params::field) == bytes)
{checks}static_assert(sizeof(Params) == {bytes});

{preamble}struct Config {{
  using Params = kiln::Params;
  static constexpr int threads = {threads};
  static constexpr int shared_bytes = {shared};
{members}}};

}}  // namespace kiln

extern "C" __global__ __launch_bounds__({threads}, {resident}) void {entry}(const __grid_constant__ kiln::Params params) {{
  kiln::{kernel}<kiln::Config>::run(params);
}}
)",
                     fmt::arg("header", header_), fmt::arg("fields", fields), fmt::arg("checks", checks),
                     fmt::arg("bytes", table().bytes), fmt::arg("preamble", preamble_),
                     fmt::arg("threads", shape.threads), fmt::arg("shared", shape.shared_bytes),
                     fmt::arg("members", members_), fmt::arg("resident", resident_blocks),
                     fmt::arg("entry", entry()), fmt::arg("kernel", kernel_));
}

}  // namespace kiln
