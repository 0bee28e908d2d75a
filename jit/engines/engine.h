// What an engine is: a family of kernels, what it supports, its knobs, and the source that it emits.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/engines/knobs.h"
#include "jit/fusion/group.h"
#include "jit/support/fail.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

class Choice;
class PlanBuilder;
struct Vendor;

template <class Enum>
class Set {
 public:
  constexpr Set() = default;
  constexpr Set(std::initializer_list<Enum> members) {
    for (const Enum member : members) bits_ |= 1U << static_cast<int>(member);
  }
  constexpr bool contains(Enum member) const { return (bits_ >> static_cast<int>(member) & 1U) != 0; }

 private:
  std::uint32_t bits_ = 0;
};

inline constexpr Set<Arch> every_architecture{Arch::sm80,  Arch::sm86,  Arch::sm87, Arch::sm89,
                                              Arch::sm90a, Arch::sm100, Arch::sm120};
inline constexpr Set<DType> scalar_dtypes{DType::f32,  DType::f16, DType::bf16,   DType::e4m3,
                                          DType::e5m2, DType::i32, DType::boolean};

// Left empty, it supports nothing.
struct Capability {
  FusionKind kind;
  Set<Arch> architectures = {};
  Set<DType> input_dtypes = {};  // of the anchor's first operand
  Set<DType> output_dtypes = {};
};

// The values of an engine's knobs, in the order of its table.
using KnobValues = std::vector<int>;

struct Engine {
  std::string_view name;
  Capability capability;
  std::span<const Knob> knobs;

  // What the capability cannot say. May be null.
  Unsupported (*inspect)(const FusionGroup& fusion) = nullptr;
  // Whether its kernel applies one of the group's quantisations. Its other functions never see the others,
  // which a later launch takes. Null: it applies none.
  bool (*applies)(const FusionGroup& fusion, const Quantization& one) = nullptr;
  // Whether operands that are not aligned are copied for it. Its other functions see only the copies.
  bool aligns_operands = false;
  // Whether it reads weights that are a concat where they are. If not, it too sees a copy.
  bool reads_concat = false;
  // An engine whose main loop it shares, so that equal knobs give equal bits.
  const Engine* rounds_like = nullptr;
  // The library that it calls in place of a kernel. Its knobs are then the library's to suggest.
  const Vendor* vendor = nullptr;
  // Of a vendor's: what the rule puts first on a GPU where Kiln's kernels have never been timed, if anything.
  // `sizes` are the typical ones.
  std::optional<Choice> (*leading_choice)(const FusionGroup& fusion, const GpuProfile& gpu,
                                          std::span<const std::int64_t> sizes) = nullptr;
  // It has run only in the simulator. No rule picks it: the tuner does, once it has checked it on the GPU.
  bool is_unproven = false;

  // Filled in by make_engine.
  const Knobs* defaults = nullptr;
  Unsupported (*resolve_knobs)(const FusionGroup& fusion, const GpuProfile& gpu,
                               KnobValues& values) = nullptr;
  void (*emit)(const FusionGroup& fusion, const KnobValues& values, PlanBuilder& plan) = nullptr;

  // Why no setting of the knobs would serve this fusion group.
  Unsupported declines(const FusionGroup& fusion, const GpuProfile& gpu) const;

  // Null if it has none of that name.
  const Knob* find_knob(std::string_view knob_name) const;
  KnobValues read(const Knobs& source) const;
  void write(const KnobValues& values, Knobs& target) const;
};

template <class EngineKnobs>
inline constexpr EngineKnobs default_knobs{};

template <class EngineKnobs>
Unsupported accept_knobs(const FusionGroup& /*fusion*/, const GpuProfile& /*gpu*/, EngineKnobs& /*knobs*/) {
  return std::nullopt;
}

// `Resolve` fills in the derived knobs, and refuses a combination that does not fit the fusion group or the
// GPU. `Emit` adds the launches.
template <class EngineKnobs, void (*Emit)(const FusionGroup&, const EngineKnobs&, PlanBuilder&),
          Unsupported (*Resolve)(const FusionGroup&, const GpuProfile&, EngineKnobs&) = accept_knobs>
constexpr Engine make_engine(Engine engine) {
  engine.defaults = &default_knobs<EngineKnobs>;
  engine.resolve_knobs = [](const FusionGroup& fusion, const GpuProfile& gpu, KnobValues& values) {
    EngineKnobs knobs;
    EngineKnobs::engine.write(values, knobs);
    Unsupported reason = Resolve(fusion, gpu, knobs);
    values = EngineKnobs::engine.read(knobs);
    return reason;
  };
  engine.emit = [](const FusionGroup& fusion, const KnobValues& values, PlanBuilder& plan) {
    EngineKnobs knobs;
    EngineKnobs::engine.write(values, knobs);
    Emit(fusion, knobs, plan);
  };
  return engine;
}

// An engine with its knobs.
class Choice {
 public:
  // Implicit, since a struct of knobs names its engine.
  template <std::derived_from<Knobs> EngineKnobs>
  Choice(const EngineKnobs& knobs) : Choice(EngineKnobs::engine, EngineKnobs::engine.read(knobs)) {}
  Choice(const Engine& chosen, KnobValues values) : engine_(&chosen), values_(std::move(values)) {}
  explicit Choice(const Engine& chosen) : Choice(chosen, chosen.read(*chosen.defaults)) {}

  // From "engine" or "engine[knob=value,...]". Throws Error (invalid_argument).
  static Choice parse(std::string_view name);
  std::string name() const;

  const Engine& engine() const { return *engine_; }
  // Nothing if it is another engine's.
  template <class EngineKnobs>
  std::optional<EngineKnobs> as() const {
    if (engine_ != &EngineKnobs::engine) return std::nullopt;
    EngineKnobs knobs;
    engine_->write(values_, knobs);
    return knobs;
  }
  // For code that goes through any engine's table. `entry` is one of engine().knobs.
  int operator[](const Knob& entry) const { return values_[&entry - engine_->knobs.data()]; }
  int& operator[](const Knob& entry) { return values_[&entry - engine_->knobs.data()]; }

  Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu);
  // Resolves the knobs, and adds the fusion group's launches.
  Unsupported emit(const FusionGroup& fusion, PlanBuilder& plan);

  bool operator==(const Choice&) const = default;

 private:
  const Engine* engine_;
  KnobValues values_;
};

std::span<const Engine* const> all_engines();

}  // namespace kiln
