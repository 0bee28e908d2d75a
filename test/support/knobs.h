// Reads a knob by the name that plans give it.
#pragma once

#include <doctest/doctest.h>

#include "jit/engines/engine.h"

namespace kiln::test {

inline int knob_of(const Choice& choice, std::string_view name) {
  const Knob* entry = choice.engine().find_knob(name);
  REQUIRE_MESSAGE(entry != nullptr, choice.name(), " has no ", name);
  return choice[*entry];
}

}  // namespace kiln::test
