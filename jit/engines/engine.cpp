// The list of engines, their capabilities, and the names of their plans.
#include "jit/engines/engine.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <array>

#include "jit/codegen/plan_builder.h"
#include "jit/engines/elementwise/quantize.h"
#include "jit/support/fail.h"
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
Unsupported ask_of_kept(const Engine& engine, const FusionGroup& fusion, Question question) {
  if (fusion.quantizations.empty()) return question(fusion);
  WorkspaceLayout unused;
  return question(hand_over_quantizations(engine, fusion, unused).kept);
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

Unsupported Engine::declines(const FusionGroup& fusion, const GpuProfile& gpu) const {
  if (fusion.kind != capability.kind) return "it computes another kind of op";
  if (!capability.architectures.contains(gpu.arch))
    return fmt::format("it does not run on {}", arch_name(gpu.arch));
  if (!fusion.operands.empty() && !capability.input_dtypes.contains(fusion.operands[0]->dtype)) {
    return fmt::format("it does not take {} operands", dtype_name(fusion.operands[0]->dtype));
  }
  return ask_of_kept(*this, fusion, [&](const FusionGroup& kept) -> Unsupported {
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

Unsupported Choice::resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu) {
  if (engine->resolve_knobs == nullptr) return std::nullopt;
  return ask_of_kept(*engine, fusion,
                     [&](const FusionGroup& kept) { return engine->resolve_knobs(kept, gpu, knobs); });
}

Unsupported Choice::emit(const FusionGroup& fusion, PlanBuilder& plan) {
  if (Unsupported reason = engine->declines(fusion, plan.gpu)) return reason;
  if (Unsupported reason = resolve_knobs(fusion, plan.gpu)) return reason;
  const Handover parts = hand_over_quantizations(*engine, fusion, plan.workspace);
  engine->emit(parts.kept, knobs, plan);
  for (const FusionGroup& later : parts.later) {
    if (Unsupported reason = Choice(engines::quantize).emit(later, plan)) return reason;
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
