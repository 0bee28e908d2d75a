// Moves the quantisations that an engine does not apply to groups of their own.
#include "jit/engines/quantize/handover.h"

#include <algorithm>
#include <utility>

namespace kiln {

Handover hand_over_quantizations(const Engine& engine, const Group& group, WorkspaceLayout& workspace) {
  Handover parts{group, {}};
  if (group.kind != GroupKind::matmul) return parts;
  std::vector<Quantization>& kept = parts.kept.quantizations;
  const auto is_refused = [&](const Quantization& one) {
    return engine.applies == nullptr || !engine.applies(parts.kept, one);
  };
  // Each new store may change the engine's mind about the others, so the search starts afresh.
  for (auto refused = kept.begin();
       (refused = std::find_if(kept.begin(), kept.end(), is_refused)) != kept.end();) {
    auto later = std::find_if(parts.later.begin(), parts.later.end(),
                              [&](const Group& other) { return other.loads[0].value == refused->value; });
    if (later == parts.later.end()) {
      parts.kept.stores.push_back({refused->value, workspace.allocate(DType::f32, group.shape)});
      later = parts.later.insert(later, {group.problem, GroupKind::quantize});
      later->shape = group.shape;
      later->loads = {parts.kept.stores.back()};
    }
    later->quantizations.push_back(std::move(*refused));
    kept.erase(refused);
  }
  return parts;
}

}  // namespace kiln
