// The ranking rule for attention's backward pass.
#include "heuristics/family.h"

namespace kiln {

void rank_attention_backward(Contest& /*contest*/) {}

}  // namespace kiln
