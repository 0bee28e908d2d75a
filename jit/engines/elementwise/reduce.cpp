// The engine for reductions: one launch, or two where there are too few results to fill the GPU.
#include "jit/codegen/reduce_step.h"
#include "jit/engines/engine.h"

namespace kiln {
namespace {

constexpr Capability capability{
    .kind = FusionKind::reduce,
    .architectures = every_architecture,
    .input_dtypes = scalar_dtypes,
    .output_dtypes = scalar_dtypes,
};

constexpr Knob knob_domains[] = {{"parts", 1, 1, 1024}};

void emit(const FusionGroup& fusion, const Knobs& knobs, PlanBuilder& plan) {
  const auto& op = std::get<ReduceOp>(fusion.anchor->op);
  const Operand& destination = *fusion.destination(0);
  const int parts = knobs["parts"];
  if (parts == 1) return add_reduce_step(plan, op.kind, *fusion.operands[0], op.axes, destination);

  Shape shape = destination.shape;
  shape.emplace_back(parts);
  const Operand partial = plan.workspace.allocate(DType::f32, shape);
  add_reduce_step(plan, op.kind, *fusion.operands[0], op.axes, partial, parts);
  add_reduce_step(plan, op.kind, partial, {static_cast<int>(destination.shape.size())}, destination);
}

}  // namespace

constinit const Engine engines::reduce{
    .name = "reduce", .capability = capability, .knobs = knob_domains, .emit = emit};

}  // namespace kiln
