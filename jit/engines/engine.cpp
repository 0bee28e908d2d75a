// The list of engines, their capabilities, and the names of their plans.
#include "jit/engines/engine.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <array>

#include "jit/engines/plan_builder.h"
#include "jit/engines/quantize/handover.h"
#include "jit/support/fail.h"
#include "jit/support/suggest.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

const Engine& engine_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Engine* engine : all_engines()) {
    if (engine->name == name) return *engine;
    known.push_back(engine->name);
  }
  fail(ErrorCode::invalid_argument, "{} is not an engine{}", quote(name), suggest(name, known));
}

// Asks a question of the part of a group that an engine's own functions see.
template <class Question>
Objection ask_of_kept(const Engine& engine, const Group& group, Question question) {
  if (group.quantizations.empty()) return question(group);
  WorkspaceLayout unused;
  return question(hand_over_quantizations(engine, group, unused).kept);
}

}  // namespace

std::span<const Engine* const> all_engines() {
  using namespace engines;
  static constexpr std::array all{
      &hopper_gemm,  &hopper_split,     &hopper_widen,  &mma_gemm,        &mma_stream,
      &general_gemm, &hopper_attention, &mma_attention, &hopper_backward, &mma_backward,
      &merge,        &pointwise,        &reduce,        &quantize,        &cublaslt};
  return all;
}

Objection Engine::declines(const Group& group, const GpuProfile& gpu) const {
  if (group.kind != capability.kind) return "it computes another kind of op";
  if (!capability.architectures.contains(gpu.arch))
    return fmt::format("it does not run on {}", arch_name(gpu.arch));
  if (!group.operands.empty() && !capability.input_dtypes.contains(group.operands[0]->dtype)) {
    return fmt::format("it does not take {} operands", dtype_name(group.operands[0]->dtype));
  }
  return ask_of_kept(*this, group, [&](const Group& kept) -> Objection {
    for (const Placement& store : kept.stores) {
      if (!capability.output_dtypes.contains(store.operand.dtype))
        return fmt::format("it does not write {}", dtype_name(store.operand.dtype));
    }
    return inspect != nullptr ? inspect(kept) : std::nullopt;
  });
}

Choice Choice::parse(std::string_view name) {
  auto [engine_name, list] = llvm::StringRef(name).trim().split('[');
  Choice choice(engine_named(engine_name.trim()));
  if (name.find('[') != std::string_view::npos && !list.consume_back("]")) {
    fail(ErrorCode::invalid_argument, "the list of knobs must end with \"]\"");
  }
  llvm::SmallVector<llvm::StringRef> settings;
  list.split(settings, ',', /*MaxSplit=*/-1, /*KeepEmpty=*/false);
  for (const llvm::StringRef setting : settings) {
    const auto [knob, digits] = setting.split('=');
    int value = 0;
    if (digits.trim().getAsInteger(10, value)) {
      fail(ErrorCode::invalid_argument, "{} is not of the form knob=integer", quote(setting.str()));
    }
    choice.knobs.set(knob.trim(), value);
  }
  return choice;
}

Objection Choice::settle(const Group& group, const GpuProfile& gpu) {
  if (engine->settle == nullptr) return std::nullopt;
  return ask_of_kept(*engine, group, [&](const Group& kept) { return engine->settle(kept, gpu, knobs); });
}

Objection Choice::emit(const Group& group, PlanBuilder& plan) {
  if (Objection objection = engine->declines(group, plan.gpu)) return objection;
  if (Objection objection = settle(group, plan.gpu)) return objection;
  const Handover parts = hand_over_quantizations(*engine, group, plan.workspace);
  engine->emit(parts.kept, knobs, plan);
  for (const Group& later : parts.later) {
    if (Objection objection = Choice(engines::quantize).emit(later, plan)) return objection;
  }
  return std::nullopt;
}

std::string Choice::name() const {
  return engine->knobs.empty() ? std::string(engine->name)
                               : fmt::format("{}[{}]", engine->name, knobs.text());
}

std::vector<Choice> parse_plan(std::string_view name) {
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::StringRef(name).split(parts, '+');
  std::vector<Choice> choices;
  try {
    for (const llvm::StringRef part : parts) choices.push_back(Choice::parse(part));
  } catch (const Error& error) {
    fail(error.code(), "plan {}: {}", quote(name), error.what());
  }
  return choices;
}

std::string plan_name(std::span<const Choice> choices) {
  return join(choices, "+", [](const Choice& choice) { return choice.name(); });
}

}  // namespace kiln
