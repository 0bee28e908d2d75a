// Gives operands their registers, and hands each statement to its chapter of instructions/.
#include "test/simulator/decoder.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "test/simulator/grid.h"

namespace kiln::sim {
namespace {

using Special = decltype(Constant::special);

template <int Axis>
void add_special_axis(std::map<std::string, Special, std::less<>>& table) {
  const auto add = [&](std::string_view name, Special value) {
    table[fmt::format("%{}.{}", name, "xyz"[Axis])] = value;
  };
  add("tid", [](const Warp& warp, int lane) -> u64 {
    return warp.grid.launch.block.coordinate(warp.index * warp_size + lane, Axis);
  });
  add("ntid", [](const Warp& warp, int) -> u64 { return warp.grid.launch.block.extents[Axis]; });
  add("ctaid", [](const Warp& warp, int) -> u64 { return warp.block.coordinate(Axis); });
  add("nctaid", [](const Warp& warp, int) -> u64 { return warp.grid.launch.grid.extents[Axis]; });
}

Special find_special(std::string_view name) {
  static const auto& table = *[] {
    auto* all = new std::map<std::string, Special, std::less<>>{
        {"%laneid", [](const Warp&, int lane) -> u64 { return lane; }}};
    add_special_axis<0>(*all);
    add_special_axis<1>(*all);
    add_special_axis<2>(*all);
    return all;
  }();
  const auto found = table.find(name);
  return found != table.end() ? found->second : nullptr;
}

// By a breadth-first search from each `ret`. What never reaches one is farthest.
void measure_distances(std::vector<Instruction>& code) {
  constexpr int never = std::numeric_limits<int>::max();
  const int count = static_cast<int>(code.size());
  std::vector<std::vector<int>> predecessors(count);
  std::deque<int> queue;
  for (int pc = 0; pc < count; ++pc) {
    Instruction& instruction = code[pc];
    for (const int target : instruction.targets) predecessors[target].push_back(pc);
    if (pc + 1 < count && (instruction.falls_through || instruction.guard))
      predecessors[pc + 1].push_back(pc);
    instruction.distance_to_exit = never;
    if (!instruction.statement->opcode.starts_with("ret") && instruction.statement->opcode != "exit")
      continue;
    // Lanes that are in a called function come before those that wait for them in the entry.
    instruction.distance_to_exit = instruction.statement->function->is_entry ? 0 : count;
    queue.push_back(pc);
  }
  for (; !queue.empty(); queue.pop_front()) {
    for (const int pc : predecessors[queue.front()]) {
      if (code[pc].distance_to_exit != never) continue;
      code[pc].distance_to_exit = code[queue.front()].distance_to_exit + 1;
      queue.push_back(pc);
    }
  }
}

std::string describe_statement(const Module& module, const Statement& statement) {
  constexpr std::size_t longest = 90;
  std::string text(statement.text.substr(0, longest));
  std::erase(text, '\t');
  return fmt::format("{}:{} `{}`", module.path, statement.line, text);
}

}  // namespace

Program::Program(std::string path, std::string text) : module(std::move(path), std::move(text)) {
  Decoder decoder(*this);
  for (const Statement& statement : module.statements) {
    first_instruction.push_back(static_cast<int>(instructions.size()));
    try {
      decoder.decode(statement);
    } catch (const std::exception& error) {
      fault("{}, at {}", error.what(), describe_statement(module, statement));
    }
  }
  for (Instruction& instruction : instructions) {
    for (int& target : instruction.targets) target = first_instruction.at(target);
  }
  measure_distances(instructions);
}

std::string Program::describe(const Instruction& instruction) const {
  return describe_statement(module, *instruction.statement);
}

void Decoder::decode(const Statement& statement) {
  statement_ = &statement;
  std::string_view rest = statement.opcode;
  name_ = rest.substr(0, rest.find('.'));
  modifiers_.clear();
  for (rest.remove_prefix(name_.size()); !rest.empty(); rest.remove_prefix(modifiers_.back().size() + 1))
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));

  for (const auto chapter :
       {decode_control, decode_conversion, decode_memory, decode_async_copy, decode_matrix, decode_tcgen05,
        decode_synchronization, decode_warp_collective, decode_floating, decode_integer}) {
    if (!chapter(*this)) continue;
    if (!modifiers_.empty()) unknown();
    return;
  }
  unknown();
}

void Decoder::unknown() const { fault("the simulator does not know the instruction {}", statement_->opcode); }

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::require(Names modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (!take(modifier)) unknown();
  }
}

int Decoder::take_one_of(Names modifiers) {
  for (int index = 0; const std::string_view modifier : modifiers) {
    if (take(modifier)) return index;
    ++index;
  }
  return -1;
}

std::string_view Decoder::take_prefixed(std::string_view prefix) {
  const auto found = std::find_if(modifiers_.begin(), modifiers_.end(),
                                  [&](std::string_view modifier) { return modifier.starts_with(prefix); });
  if (found == modifiers_.end()) return {};
  const std::string_view rest = found->substr(prefix.size());
  modifiers_.erase(found);
  return rest;
}

void Decoder::ignore(Names modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

void Decoder::ignore_cache_hints() {
  ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"});
  while (!take_prefixed("L1::").empty() || !take_prefixed("L2::").empty()) {
  }
}

Type Decoder::type(bool keep) {
  for (const std::string_view modifier : modifiers_) {
    const std::optional<Type> found = find_type(modifier);
    if (!found) continue;
    if (!keep) take(modifier);
    return *found;
  }
  unknown();
}

Space Decoder::space() {
  static const std::pair<std::string_view, Space> spaces[] = {
      {"global", Space::global},    {"const", Space::global},
      {"shared", Space::shared},    {"shared::cta", Space::shared},
      {"local", Space::local},      {"shared::cluster", Space::shared_cluster},
      {"param", Space::param},      {"param::entry", Space::param},
      {"param::func", Space::param}};
  for (const std::string_view modifier : modifiers_) {
    for (const auto& [spelling, space] : spaces) {
      if (spelling == modifier && take(modifier)) return space;
    }
  }
  return Space::generic;
}

std::optional<Rounding> Decoder::rounding() {
  const int index = take_one_of({"rn", "rz", "rm", "rp", "rna"});
  return index < 0 ? std::nullopt : std::optional(static_cast<Rounding>(index));
}

const Operand& Decoder::operand(std::size_t index) const {
  if (index >= operand_count()) fault("{} has too few operands", statement_->opcode);
  return statement_->operands[index];
}

const Symbol& Decoder::symbol(const Operand& name) const {
  const Symbol* found = statement_->scope->find(name.text);
  if (found == nullptr) fault("the simulator does not know the name \"{}\"", name.text);
  return *found;
}

Register Decoder::allocate(bool is_wide) {
  const Register fresh{program_.slots, is_wide};
  program_.slots += is_wide ? 2 : 1;
  return fresh;
}

Register Decoder::named_register(const void* owner, std::string_view name, bool is_wide) {
  const auto [entry, is_new] = registers_.try_emplace({owner, name});
  if (is_new) entry->second = allocate(is_wide);
  return entry->second;
}

Register Decoder::constant(u64 value, bool is_wide, Special special) {
  const auto [entry, is_new] =
      constants_.try_emplace({value, is_wide, reinterpret_cast<std::uintptr_t>(special)});
  if (is_new) program_.constants.push_back({entry->second = allocate(is_wide), value, special});
  return entry->second;
}

Register Decoder::variable_address(const Symbol& variable, i64 offset, bool is_wide) {
  if (variable.space == Space::shared) {
    const u64 start = variable.bytes == 0 ? program_.module.dynamic_shared_start : variable.offset;
    return constant(start + offset, is_wide,
                    [](const Warp& warp, int) -> u64 { return warp.block.window(); });
  }
  if (variable.space != Space::global) return constant(variable.offset + offset, is_wide);
  const auto [entry, is_new] = program_.variables.try_emplace(&variable, variable.bytes);
  u8* data = entry->second.data();
  if (is_new) {
    const std::size_t size = variable.type.total_bits() / 8;
    if (variable.initializer.size() * size > variable.bytes) fault("a variable has too many initial values");
    std::memset(data, 0, variable.bytes);
    for (std::size_t i = 0; i < variable.initializer.size(); ++i) {
      const u64 bits = literal_bits(variable.initializer[i], variable.type);
      std::memcpy(data + i * size, &bits, size);
    }
  }
  return constant(reinterpret_cast<u64>(data) + offset, is_wide);
}

Register Decoder::source(const Operand& operand, const Type& type) {
  const bool is_wide = type.total_bits() == 64;
  if (operand.kind == Operand::number) return constant(literal_bits(operand, type), is_wide);
  if (operand.kind == Operand::group && operand.items.size() == 1) return source(operand.items[0], type);
  if (operand.kind != Operand::name) unknown();
  if (statement_->scope->find(operand.text) == nullptr) {
    if (const Special special = find_special(operand.text)) return constant(0, is_wide, special);
  }
  const Symbol& named = symbol(operand);
  if (named.kind == Symbol::variable) return variable_address(named, operand.offset, is_wide);
  Register found = named_register(&named, operand.text, named.type.total_bits() == 64);
  found.negated = operand.negated;
  reads_.push_back(found.slot);
  return found;
}

Register Decoder::destination(const Operand& operand) {
  if (operand.text == "_") return {};
  const Symbol& named = symbol(operand);
  const Register found = named_register(&named, operand.text, named.type.total_bits() == 64);
  writes_.push_back(found.slot);
  return found;
}

std::vector<Register> Decoder::sources(const Operand& operand, const Type& type) {
  if (operand.kind != Operand::group) return {source(operand, type)};
  std::vector<Register> all(operand.items.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = source(operand.items[i], type);
  return all;
}

std::vector<Register> Decoder::destinations(std::size_t index) {
  const Operand& group = operand(index);
  if (group.kind != Operand::group) return {destination(group)};
  std::vector<Register> all(group.items.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = destination(group.items[i]);
  return all;
}

std::pair<Register, Register> Decoder::destination_pair() {
  const std::vector<Register> all = destinations();
  return {all.at(0), all.size() > 1 ? all[1] : Register()};
}

Address Decoder::address(std::size_t index, Space space) {
  const Operand& written = operand(index);
  if (written.kind != Operand::address) unknown();
  const Operand& base = written.items.at(0);
  // A variable's name gives its space, which for a parameter of a .func is not the one that is written.
  if (base.kind == Operand::name && symbol(base).kind == Symbol::variable) space = symbol(base).space;
  return {space, source(base, type_named("b64")), written.offset};
}

i64 Decoder::immediate(std::size_t index) const {
  if (operand(index).kind != Operand::number) unknown();
  return static_cast<i64>(literal_bits(operand(index), type_named("s64")));
}

bool Decoder::emit_from(std::span<const Maker> makers) {
  const auto maker =
      std::find_if(makers.begin(), makers.end(), [&](const Maker& each) { return each.first == name_; });
  if (maker != makers.end()) emit(maker->second(*this));
  return maker != makers.end();
}

Instruction& Decoder::emit(Action action) {
  Instruction instruction{statement_, std::move(action), {}, std::move(reads_), std::move(writes_)};
  if (statement_->guard) instruction.guard = source(*statement_->guard, type_named("pred"));
  reads_ = writes_ = {};
  return program_.instructions.emplace_back(std::move(instruction));
}

}  // namespace kiln::sim
