// Turns a plan into its kernels' source and its tables.
#include "jit/engines/emit.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>

#include "jit/engines/gemm/gemm.h"
#include "jit/engines/gemm/unfused.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

void require_served(const Unsupported& reason, std::string_view plan, const Choice& choice) {
  if (reason)
    fail(ErrorCode::unsupported, "plan {}: {} declines: {}", quote(plan), choice.engine().name, *reason);
}

// 1 if `rows` is over `least` and at most `most`, and else 0. The first piece also takes no rows at all.
Expr is_between(const Expr& rows, std::int64_t least, std::int64_t most) {
  const Expr over = rows + -least, room = rows * -1 + (most + 1);
  return max(min(least == 0 ? room : most == max_extent ? over : min(over, room), 1), 0);
}

}  // namespace

bool takes_pieces(const FusionGroup& fusion) {
  const Constraints& constraints = fusion.problem->constraints;
  return fusion.kind == FusionKind::matmul && constraints.max_sms == 0 && !constraints.batch_invariant &&
         !needs_aligned_copies(fusion);
}

PlanSpec PlanSpec::parse(std::string_view name) {
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::StringRef(name).split(parts, '+');
  PlanSpec spec;
  try {
    for (llvm::StringRef part : parts) {
      for (std::int64_t before = 0; part.contains('|'); part = part.split('|').second) {
        const auto [choice, bound] = part.split('|').first.split("<=");
        std::int64_t rows = 0;
        if (bound.trim().getAsInteger(10, rows) || rows <= before || rows > max_extent)
          fail(ErrorCode::invalid_argument,
               "each \"|\" must follow \"<=\" and more rows than the one before");
        spec.pieces.push_back({spec.choices.size(), before = rows, Choice::parse(choice)});
      }
      spec.choices.push_back(Choice::parse(part));
    }
  } catch (const Error& error) {
    fail(error.code(), "plan {}: {}", quote(name), error.what());
  }
  return spec;
}

std::string PlanSpec::name() const {
  std::vector<std::string> names(choices.size());
  for (const Piece& piece : pieces)
    names[piece.group] += fmt::format("{}<={}|", piece.choice.name(), piece.most_rows);
  for (std::size_t group = 0; group < choices.size(); ++group) names[group] += choices[group].name();
  return join(names, "+");
}

bool PlanSpec::calls_vendor() const {
  return std::any_of(choices.begin(), choices.end(),
                     [](const Choice& choice) { return choice.engine().vendor != nullptr; });
}

bool PlanSpec::is_unproven() const {
  return std::any_of(choices.begin(), choices.end(),
                     [](const Choice& one) { return one.engine().is_unproven; }) ||
         std::any_of(pieces.begin(), pieces.end(),
                     [](const Piece& one) { return one.choice.engine().is_unproven; });
}

PlanSpec resolve_plan(const Partition& parts, const GpuProfile& gpu, std::string_view name) {
  PlanSpec spec = PlanSpec::parse(name);
  if (spec.choices.size() != parts.groups.size()) {
    fail(ErrorCode::unsupported, "plan {} names {} engines, but the graph needs {}, joined by \"+\"",
         quote(name), spec.choices.size(), parts.groups.size());
  }
  const auto resolve = [&](Choice& choice, const FusionGroup& fusion) {
    const GpuProfile allowed = within(gpu, fusion.problem->constraints);
    require_served(choice.engine().declines(fusion, allowed), name, choice);
    require_served(choice.resolve_knobs(fusion, allowed), name, choice);
  };
  for (auto fusion = parts.groups.begin(); Choice & choice : spec.choices) resolve(choice, *fusion++);
  for (Piece& piece : spec.pieces) {
    const FusionGroup& fusion = parts.groups[piece.group];
    if (!takes_pieces(fusion) || piece.choice.engine().vendor != nullptr ||
        spec.choices[piece.group].engine().vendor != nullptr)
      require_served("only Kiln's own kernels share out rows, and only those of a GEMM with no constraints",
                     name, piece.choice);
    resolve(piece.choice, fusion);
  }
  return spec;
}

EmittedPlan emit_plan(const Partition& parts, const GpuProfile& gpu, PlanSpec spec) {
  PlanBuilder plan(*parts.groups.at(0).problem, gpu, parts.workspace);
  for (const Limit& limit : parts.limits) plan.limit(limit.what, limit.value, limit.least, limit.most);
  const std::string name = spec.name();
  auto piece = spec.pieces.begin();
  for (std::size_t group = 0; group < parts.groups.size(); ++group) {
    const FusionGroup& fusion = parts.groups[group];
    std::int64_t before = 0;
    for (; piece != spec.pieces.end() && piece->group == group; before = piece++->most_rows) {
      plan.condition = is_between(Gemm(fusion).m(), before, piece->most_rows);
      require_served(piece->choice.emit(fusion, plan), name, piece->choice);
    }
    plan.condition = before == 0 ? 1 : is_between(Gemm(fusion).m(), before, max_extent);
    require_served(spec.choices[group].emit(fusion, plan), name, spec.choices[group]);
  }
  return plan.finish(name);
}

EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name) {
  const Partition parts = partition(problem);
  return emit_plan(parts, gpu, resolve_plan(parts, gpu, name));
}

}  // namespace kiln
