// The counter-based generator of dropout. Compiles on the host too.
#pragma once

namespace kiln {

struct Philox {
  unsigned first, second;
};

// Philox2x32 with 7 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2,
// 3".
constexpr Philox philox(unsigned first, unsigned second, unsigned key) {
  for (unsigned round = 0; round < 7; ++round) {
    const unsigned long long product = 0xd256d193ULL * first;
    first = static_cast<unsigned>(product >> 32) ^ (key + round * 0x9e3779b9U) ^ second;
    second = static_cast<unsigned>(product);
  }
  return {first, second};
}

}  // namespace kiln
