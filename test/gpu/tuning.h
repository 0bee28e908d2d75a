// A cache of its own for a test that tunes.
#pragma once

#include "kiln/session.h"
#include "test/support/scratch_cache.h"

namespace kiln::test {

inline constexpr TuneOptions briefly{.candidates = 3, .budget = std::chrono::milliseconds(5)};

struct Tuning : ScratchCache {
  Session open(Mode mode = Mode::own) {
    return Session(
        {.cache_dir = folder,
         .mode = mode,
         .log_level = LogLevel::warning,
         .log_sink = [this](LogLevel, std::string_view message) { warnings.emplace_back(message); }});
  }
};

}  // namespace kiln::test
