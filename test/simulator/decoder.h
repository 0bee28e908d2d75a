// Turns a statement into instructions. instructions/ has a file for each chapter of the ISA.
#pragma once

#include <initializer_list>
#include <span>
#include <tuple>

#include "test/simulator/program.h"

namespace kiln::sim {

// [base + offset]
struct Address {
  Space space;
  Register base;
  i64 offset;
};

// A decoding function takes the modifiers that it implements. One that is left makes the instruction unknown,
// so that none is silently ignored.
class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;

  explicit Decoder(Program& program) : program_(program) {}
  void decode(const Statement& statement);

  const Program& program() const { return program_; }
  const Function& function() const { return *statement_->function; }
  [[noreturn]] void unknown() const;

  // "ld" for ld.global.f32.
  std::string_view name() const { return name_; }
  bool take(std::string_view modifier);
  void require(Names modifiers);
  // The index of the first of these that is there, or -1.
  int take_one_of(Names modifiers);
  // The rest of a modifier that starts so, or nothing.
  std::string_view take_prefixed(std::string_view prefix);
  // For modifiers that change only speed, or only what the simulator does not model.
  void ignore(Names modifiers);
  void ignore_scope() { ignore({"cta", "cluster", "gpu", "sys"}); }
  void ignore_cache_hints();
  // The first type that is left. It stays if `keep`.
  Type type(bool keep = false);
  Space space();
  std::optional<Rounding> rounding();

  std::size_t operand_count() const { return statement_->operands.size(); }
  const Operand& operand(std::size_t index) const;
  const Symbol& symbol(const Operand& name) const;
  // `type` gives an immediate its form.
  Register source(const Operand& operand, const Type& type);
  Register source(std::size_t index, const Type& type) { return source(operand(index), type); }
  Register source(std::size_t index, std::string_view type = "b32") {
    return source(index, type_named(type));
  }
  Register destination(const Operand& operand);
  Register destination(std::size_t index = 0) { return destination(operand(index)); }
  // The items of a group, or else the operand alone.
  std::vector<Register> sources(const Operand& operand, const Type& type);
  std::vector<Register> destinations(std::size_t index = 0);
  // The two of "d|p", where the second is optional.
  std::pair<Register, Register> destination_pair();
  Address address(std::size_t index, Space space);
  i64 immediate(std::size_t index) const;
  // Where a function keeps the instruction to return to.
  Register link_register(const Function& function) { return named_register(&function, {}, false); }

  // The operands that were read since the last call belong to this instruction.
  Instruction& emit(Action action);
  // Emits the action of the maker that has the statement's name, if one does.
  using Maker = std::pair<std::string_view, Action (*)(Decoder&)>;
  bool emit_from(std::span<const Maker> makers);

 private:
  Register named_register(const void* owner, std::string_view name, bool is_wide);
  Register constant(u64 value, bool is_wide, decltype(Constant::special) special = nullptr);
  Register variable_address(const Symbol& variable, i64 offset, bool is_wide);
  Register allocate(bool is_wide);

  Program& program_;
  std::map<std::pair<const void*, std::string_view>, Register> registers_;
  std::map<std::tuple<u64, bool, std::uintptr_t>, Register> constants_;

  const Statement* statement_ = nullptr;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  std::vector<u32> reads_, writes_;
};

// Each emits the statement and returns true if its name belongs to that chapter.
bool decode_control(Decoder& decoder);
bool decode_conversion(Decoder& decoder);
bool decode_floating(Decoder& decoder);
bool decode_integer(Decoder& decoder);
bool decode_memory(Decoder& decoder);
bool decode_async_copy(Decoder& decoder);
bool decode_synchronization(Decoder& decoder);
bool decode_warp_collective(Decoder& decoder);
bool decode_matrix(Decoder& decoder);
bool decode_tcgen05(Decoder& decoder);

}  // namespace kiln::sim
