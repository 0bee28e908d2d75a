// The settings that tell one of an engine's kernels from another.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kiln {

// A knob takes the multiples of `step` from `least` to `most`.
struct Knob {
  // As a preset: the engine derives the value from the other knobs.
  static constexpr int derived = -1;

  std::string_view name;
  int preset;
  int least;
  int most;
  int step = 1;
};

class Knobs {
 public:
  using Setting = std::pair<std::string_view, int>;

  explicit Knobs(std::span<const Knob> domains, std::initializer_list<Setting> settings = {});

  int operator[](std::string_view name) const { return values_[index_of(name)]; }

  // Throws Error (invalid_argument) for an unknown knob or a value outside its domain.
  void set(std::string_view name, int value);
  // Sets a knob that was left to the engine.
  void derive(std::string_view name, int value);

  std::span<const Knob> domains() const { return domains_; }
  bool has(std::string_view name) const;

  // "m=128,n=256"
  std::string text() const;

 private:
  std::size_t index_of(std::string_view name) const;

  std::span<const Knob> domains_;
  std::vector<int> values_;
};

}  // namespace kiln
