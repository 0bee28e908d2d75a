// Knobs: the settings that tell one of an engine's kernels from another.
#pragma once

#include <algorithm>
#include <string_view>

namespace kiln {

// The base of each engine's struct of knobs. Its members are ints with defaults, and `engine` names its
// owner.
struct Knobs {};

// As a default: the engine derives the value from the other knobs.
inline constexpr int derived = -1;

// The multiples of `step` from `least` to `most`.
struct KnobRange {
  int least;
  int most;
  int step = 1;

  constexpr bool contains(int value) const { return value >= least && value <= most && value % step == 0; }
};

// What a knob does to a row's bits, for batch invariance. test/gpu/constraints_test.cpp checks these claims.
enum KnobEffect {
  keeps_bits,    // it decides which thread has an element or how operands travel, but not the order of a sum
  changes_bits,  // or it is not known to keep them
  splits_sum,    // split-K and the like: it changes them, and 1 turns it off
};

struct Knob {
  int Knobs::*field;
  std::string_view name;  // in plan names, which users' pins store
  KnobRange range;
  KnobEffect effect;
};

template <class EngineKnobs>
constexpr Knob knob(int EngineKnobs::*field, std::string_view name, KnobRange range, KnobEffect effect) {
  return {static_cast<int Knobs::*>(field), name, range, effect};
}

// Sets `field`, a member of `knobs`, to `value` clamped to its range, unless it has been set.
template <class EngineKnobs>
void derive(EngineKnobs& knobs, int& field, int value) {
  if (field != derived) return;
  for (const Knob& one : EngineKnobs::engine.knobs) {
    if (&(knobs.*one.field) == &field) field = std::clamp(value, one.range.least, one.range.most);
  }
}

}  // namespace kiln
