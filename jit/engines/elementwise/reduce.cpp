// The engine for reductions: one launch, or two where there are too few results to fill the GPU.
#include "jit/codegen/reduce_step.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/engines/engine.h"

namespace kiln {
namespace {

constexpr Capability reduce_capability{
    .kind = FusionKind::reduce,
    .architectures = every_architecture,
    .input_dtypes = scalar_dtypes,
    .output_dtypes = scalar_dtypes,
};

constexpr Knob reduce_knobs[] = {
    knob(&ReduceKnobs::parts, "parts", {1, 1024}, changes_bits),
};

void emit(const FusionGroup& fusion, const ReduceKnobs& knobs, PlanBuilder& plan) {
  const auto& op = std::get<ReduceOp>(fusion.anchor->op);
  const Operand destination = without_reduced_axes(*fusion.destination(0), op);
  const int parts = knobs.parts;
  if (parts == 1) return add_reduce_step(plan, op.kind, *fusion.operands[0], op.axes, destination);

  Shape shape = destination.shape;
  shape.emplace_back(parts);
  const Operand partial = plan.workspace.allocate(DType::f32, shape);
  add_reduce_step(plan, op.kind, *fusion.operands[0], op.axes, partial, parts);
  add_reduce_step(plan, op.kind == Reduction::mean ? Reduction::sum : op.kind, partial,
                  {static_cast<int>(destination.shape.size())}, destination);
}

}  // namespace

constinit const Engine engines::reduce = make_engine<ReduceKnobs, emit>(
    {.name = "reduce", .capability = reduce_capability, .knobs = reduce_knobs});

}  // namespace kiln
