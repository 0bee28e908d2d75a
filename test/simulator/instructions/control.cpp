// Branches, calls and exits.
#include "test/simulator/grid.h"

namespace kiln::sim {
namespace {

Instruction& emit_jump(Decoder& decoder, Action action) {
  decoder.ignore({"uni"});
  Instruction& instruction = decoder.emit(std::move(action));
  instruction.falls_through = false;
  return instruction;
}

void decode_indexed_branch(Decoder& decoder) {
  decoder.require({"idx"});
  Instruction& instruction = emit_jump(decoder, [index = decoder.source(0)](Warp& warp, Mask lanes) {
    const std::vector<int>& targets = warp.instruction().targets;
    for (const int lane : LanesOf(lanes)) {
      if (warp.get(index, lane) >= targets.size())
        fault("the index {} has no branch target", warp.get(index, lane));
      warp.jump(1U << lane, targets[warp.get(index, lane)]);
    }
  });
  for (const Operand& label : decoder.symbol(decoder.operand(1)).initializer)
    instruction.targets.push_back(decoder.symbol(label).statement);
}

// Between the caller's .param variables and the callee's, all of which are in local memory.
void emit_parameter_copies(Decoder& decoder, const Operand& names, const std::vector<const Symbol*>& formal,
                           bool to_callee) {
  if (names.items.size() != formal.size()) fault("the call does not fit its function");
  for (std::size_t i = 0; i < formal.size(); ++i) {
    const Symbol *from = &decoder.symbol(names.items[i]), *to = formal[i];
    if (from->kind != Symbol::variable || from->bytes != to->bytes) decoder.unknown();
    if (!to_callee) std::swap(from, to);
    decoder.emit([=](Warp& warp, Mask lanes) {
      for (const int lane : LanesOf(lanes))
        std::memcpy(warp.local_memory(lane) + to->offset, warp.local_memory(lane) + from->offset, to->bytes);
    });
  }
}

// call (results), function, (arguments)
void decode_call(Decoder& decoder) {
  decoder.ignore({"uni"});
  const std::size_t name = decoder.operand(0).kind == Operand::group ? 1 : 0;
  const auto found = decoder.program().module.functions.find(decoder.operand(name).text);
  if (found == decoder.program().module.functions.end() || found->second.first_statement < 0)
    fault("the simulator cannot call {}, which the module does not define", decoder.operand(name).text);
  const Function& callee = found->second;
  if (name + 1 < decoder.operand_count())
    emit_parameter_copies(decoder, decoder.operand(name + 1), callee.parameters, true);
  decoder.emit([&callee, link = decoder.link_register(callee)](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) warp.set(link, lane, warp.pc() + 1);
    warp.jump(lanes, warp.grid.program.start_of(callee));
  });
  if (name == 1) emit_parameter_copies(decoder, decoder.operand(0), callee.results, false);
}

}  // namespace

bool decode_control(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "bra") {
    emit_jump(decoder, [](Warp& warp, Mask lanes) {
      warp.jump(lanes, warp.instruction().targets[0]);
    }).targets = {decoder.symbol(decoder.operand(0)).statement};
  } else if (name == "brx") {
    decode_indexed_branch(decoder);
  } else if (name == "call") {
    decode_call(decoder);
  } else if (name == "exit" || (name == "ret" && decoder.function().is_entry)) {
    emit_jump(decoder, [](Warp& warp, Mask lanes) { warp.exit(lanes); });
  } else if (name == "ret") {
    emit_jump(decoder, [link = decoder.link_register(decoder.function())](Warp& warp, Mask lanes) {
      for (const int lane : LanesOf(lanes)) warp.jump(1U << lane, static_cast<int>(warp.get(link, lane)));
    });
  } else if (name == "trap") {
    emit_jump(decoder, [](Warp&, Mask) { fault("the kernel traps"); });
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::sim
