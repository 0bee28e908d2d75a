// A module decoded for execution: each instruction is a function of a warp, and each operand a register.
#pragma once

#include <functional>
#include <memory>

#include "test/simulator/global_memory.h"
#include "test/simulator/syntax.h"

namespace kiln::sim {

class Warp;

inline constexpr int warp_size = 32;
// A bit for each lane.
using Mask = u32;
inline constexpr Mask all_lanes = ~Mask{0};

// A slot holds 32 bits for each lane, and a 64-bit register takes two. A narrower register has its value in
// the low bits and anything above them. A predicate is bit 0.
struct Register {
  u32 slot = 0;
  bool is_wide = false;
  bool negated = false;
};

// Slots 0 and 1 take what is written to "_".
inline constexpr u32 sink_slots = 2;

// A register that is set before the warp starts: an immediate, an address, or a special register such as
// %tid.
struct Constant {
  Register place;
  u64 value;
  u64 (*special)(const Warp&, int lane) = nullptr;  // is added to the value
};

// Executes an instruction in those of the warp's lanes that are active and pass its guard.
using Action = std::function<void(Warp&, Mask)>;

struct Instruction {
  // How it may use a register that a wgmma in flight will write.
  enum class Accumulators { forbidden, copied, chained };

  const Statement* statement;
  Action action;
  std::optional<Register> guard;
  std::vector<u32> reads, writes;  // slots
  Accumulators accumulators = Accumulators::forbidden;
  std::vector<int> targets = {};  // where it may jump
  bool falls_through = true;      // when its guard passes
  // Of a diverged warp's paths, the one that is farthest from the exit runs first. A post-dominator is nearer
  // than all that leads to it, so paths meet there.
  int distance_to_exit = 0;
};

struct Program {
  // Throws for an instruction that it does not know, and names it.
  Program(std::string path, std::string text);

  int start_of(const Function& function) const { return first_instruction.at(function.first_statement); }
  // "kernel.ptx:12 `bar.sync 0`"
  std::string describe(const Instruction& instruction) const;

  const Module module;
  std::vector<Instruction> instructions;
  std::vector<int> first_instruction;  // of each statement
  std::vector<Constant> constants;
  std::map<const Symbol*, Allocation> variables;  // those in global memory
  u32 slots = sink_slots;
};

}  // namespace kiln::sim
