// A PTX module as it is written: its functions, their scopes and their statements.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "test/simulator/types.h"

namespace kiln::sim {

enum class Space { generic, global, shared, shared_cluster, local, param };

struct Operand {
  // `group` is any of {a, b}, (a, b) and a|b. An address is [items] or [items[0] + offset].
  enum Kind { name, number, group, address };

  Kind kind = name;
  std::string_view text = {};
  bool negated = false;  // by "!" or "-"
  i64 offset = 0;
  std::vector<Operand> items = {};
};

// A number's bits as an operand of this type.
u64 literal_bits(const Operand& number, const Type& type);

struct Symbol {
  enum Kind { registers, variable, label };

  Kind kind;
  Type type = {};
  Space space = Space::generic;
  u64 offset = 0;                         // of a variable in its space, except in global memory
  u64 bytes = 0;                          // 0 for dynamic shared memory
  std::vector<Operand> initializer = {};  // a variable's values, or the labels of .branchtargets
  int statement = 0;                      // that a label precedes
};

struct Scope {
  // "%r" stands for all that "%r<9>" declares. Null if there is none.
  const Symbol* find(std::string_view name) const;

  const Scope* parent = nullptr;
  std::map<std::string_view, Symbol> symbols = {};
};

struct Function {
  std::string_view name;
  bool is_entry = false;
  // An entry's are in the space `param`. Those of a .func are in `local`, since no function recurses.
  std::vector<const Symbol*> parameters = {}, results = {};
  int first_statement = -1;  // if it is only declared
  u32 max_threads = 1024;
  u32 min_blocks = 1;
};

struct Statement {
  int line;
  std::string_view text;
  const Scope* scope;
  const Function* function;
  std::optional<Operand> guard = {};
  std::string_view opcode = {};  // with its modifiers
  std::vector<Operand> operands = {};
};

// The first KiB of shared memory belongs to the system.
inline constexpr u32 first_shared_byte = 1024;

struct Module {
  // Throws with the line that it cannot read. `path` is what messages call the text.
  Module(std::string path, std::string text);
  Module(const Module&) = delete;

  const std::string path;
  const std::string text;
  std::deque<Scope> scopes;
  std::map<std::string_view, Function> functions;
  std::vector<Statement> statements;
  u64 local_bytes = 0;
  u64 dynamic_shared_start = first_shared_byte;
};

}  // namespace kiln::sim
