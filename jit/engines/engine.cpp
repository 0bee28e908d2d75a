// The registry of engines, and what all of them do alike.
#include "jit/engines/engine.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <array>

#include "jit/codegen/plan_builder.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/engines/elementwise/quantize.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/unfused.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"
#include "jit/vendor/cublaslt/engine.h"
#include "jit/vendor/cudnn/engine.h"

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

const Knob& knob_named(const Engine& engine, std::string_view name) {
  if (const Knob* entry = engine.find_knob(name)) return *entry;
  std::vector<std::string_view> known;
  for (const Knob& entry : engine.knobs) known.push_back(entry.name);
  fail(ErrorCode::invalid_argument, "{} is not a knob of this engine{}", quote(name), suggest(name, known));
}

Unsupported out_of_range(const Knob& entry, int value) {
  const auto [least, most, step] = entry.range;
  if (entry.range.contains(value)) return std::nullopt;
  return fmt::format("{} is {}, but it takes {} to {}{}", entry.name, value, least, most,
                     step > 1 ? fmt::format(" in steps of {}", step) : "");
}

// With a plan, it adds the launches that make the copies.
FusionGroup on_copies(const Engine& engine, FusionGroup fusion, PlanBuilder* plan = nullptr) {
  if (!engine.reads_concat) fusion = on_joined_copy(std::move(fusion), plan);
  return engine.aligns_operands ? on_aligned_copies(std::move(fusion), plan) : std::move(fusion);
}

// Asks a question of the part of a group that an engine's own functions see.
template <class Question>
Unsupported ask_of_kept(const Engine& engine, const FusionGroup& fusion, Question question) {
  const bool copies = (engine.aligns_operands && needs_aligned_copies(fusion)) ||
                      (!engine.reads_concat && has_joined_weights(fusion));
  if (fusion.quantizations.empty() && !copies) return question(fusion);
  WorkspaceLayout unused;
  return question(on_copies(engine, hand_over_quantizations(engine, fusion, unused).kept));
}

}  // namespace

std::span<const Engine* const> all_engines() {
  using namespace engines;
  static constexpr std::array all{&hopper_gemm,   &hopper_split,    &hopper_widen,     &mma_gemm,
                                  &mma_stream,    &general_gemm,    &hopper_attention, &hopper_wide_attention,
                                  &mma_attention, &hopper_backward, &mma_backward,     &merge,
                                  &pointwise,     &reduce,          &quantize,         &row,
                                  &sm100_gemm,    &sm120_gemm,      &sm100_attention,  &sm120_attention,
                                  &cublaslt,      &cudnn,           &cudnn_backward};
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

const Knob* Engine::find_knob(std::string_view knob_name) const {
  const auto found =
      std::find_if(knobs.begin(), knobs.end(), [&](const Knob& entry) { return entry.name == knob_name; });
  return found == knobs.end() ? nullptr : &*found;
}

KnobValues Engine::read(const Knobs& source) const {
  KnobValues values;
  values.reserve(knobs.size());
  for (const Knob& entry : knobs) values.push_back(source.*entry.field);
  return values;
}

void Engine::write(const KnobValues& values, Knobs& target) const {
  for (auto value = values.begin(); const Knob& entry : knobs) target.*entry.field = *value++;
}

Choice Choice::parse(std::string_view name) {
  auto [engine_name, list] = llvm::StringRef(name).trim().split('[');
  const Engine& engine = engine_named(engine_name.trim());
  Choice choice(engine);
  if (name.find('[') != std::string_view::npos && !list.consume_back("]")) {
    fail(ErrorCode::invalid_argument, "the list of knobs must end with \"]\"");
  }
  llvm::SmallVector<llvm::StringRef> settings;
  list.split(settings, ',', /*MaxSplit=*/-1, /*KeepEmpty=*/false);
  for (const llvm::StringRef setting : settings) {
    const auto [knob_name, digits] = setting.split('=');
    int value = 0;
    if (digits.trim().getAsInteger(10, value)) {
      fail(ErrorCode::invalid_argument, "{} is not of the form knob=integer", quote(setting.str()));
    }
    const Knob& entry = knob_named(engine, knob_name.trim());
    if (Unsupported reason = out_of_range(entry, value)) fail(ErrorCode::invalid_argument, "{}", *reason);
    choice[entry] = value;
  }
  return choice;
}

std::string Choice::name() const {
  if (engine_->knobs.empty()) return std::string(engine_->name);
  const auto setting = [&](const Knob& entry) { return fmt::format("{}={}", entry.name, (*this)[entry]); };
  return fmt::format("{}[{}]", engine_->name, join(engine_->knobs, ",", setting));
}

Unsupported Choice::resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu) {
  for (const Knob& entry : engine_->knobs) {
    if ((*this)[entry] == engine_->defaults->*entry.field) continue;
    if (Unsupported reason = out_of_range(entry, (*this)[entry])) return reason;
  }
  return ask_of_kept(*engine_, fusion,
                     [&](const FusionGroup& kept) { return engine_->resolve_knobs(kept, gpu, values_); });
}

Unsupported Choice::emit(const FusionGroup& fusion, PlanBuilder& plan) {
  if (Unsupported reason = engine_->declines(fusion, plan.gpu)) return reason;
  if (Unsupported reason = resolve_knobs(fusion, plan.gpu)) return reason;
  const Handover parts = hand_over_quantizations(*engine_, fusion, plan.workspace);
  engine_->emit(on_copies(*engine_, parts.kept, &plan), values_, plan);
  for (const FusionGroup& later : parts.later) {
    if (Unsupported reason = Choice(QuantizeKnobs{}).emit(later, plan)) return reason;
  }
  return std::nullopt;
}

}  // namespace kiln
