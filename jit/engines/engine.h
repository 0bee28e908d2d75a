// What an engine is: a family of kernels, what it supports, its knobs, and the source that it emits.
#pragma once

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

class PlanBuilder;

template <class Enum>
class Set {
 public:
  constexpr Set(std::initializer_list<Enum> members = {}) {
    for (const Enum member : members) bits_ |= 1U << static_cast<int>(member);
  }
  constexpr bool contains(Enum member) const { return (bits_ >> static_cast<int>(member) & 1U) != 0; }

 private:
  std::uint32_t bits_ = 0;
};

inline constexpr Set<Arch> every_architecture{Arch::sm80,  Arch::sm86,  Arch::sm89,
                                              Arch::sm90a, Arch::sm100, Arch::sm120};
inline constexpr Set<DType> scalar_dtypes{DType::f32,  DType::f16,  DType::bf16,
                                          DType::e4m3, DType::e5m2, DType::i32};

// Left empty, it supports nothing.
struct Capability {
  FusionKind kind;
  Set<Arch> architectures = {};
  Set<DType> input_dtypes = {};  // of the anchor's first operand
  Set<DType> output_dtypes = {};
};

struct Engine {
  std::string_view name;
  Capability capability;
  std::span<const Knob> knobs;

  // What the capability cannot say. May be null.
  Unsupported (*inspect)(const FusionGroup& fusion) = nullptr;
  // Fills in the derived knobs, and objects to a combination that does not fit the group or the GPU. May be
  // null.
  Unsupported (*resolve_knobs)(const FusionGroup& fusion, const GpuProfile& gpu, Knobs& knobs) = nullptr;
  void (*emit)(const FusionGroup& fusion, const Knobs& knobs, PlanBuilder& plan);
  // Whether its kernel applies one of a product's quantisations. The functions above never see the others,
  // which a later launch takes. Null: it applies none.
  bool (*applies)(const FusionGroup& fusion, const Quantization& one) = nullptr;

  // Why no setting of the knobs would serve this group.
  Unsupported declines(const FusionGroup& fusion, const GpuProfile& gpu) const;
};

// An engine with its knobs.
struct Choice {
  explicit Choice(const Engine& chosen, std::initializer_list<Knobs::Setting> settings = {})
      : engine(&chosen), knobs(chosen.knobs, settings) {}

  // From "engine" or "engine[knob=value,...]". Throws Error (invalid_argument).
  static Choice parse(std::string_view name);
  std::string name() const;

  Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu);
  // Settles the knobs, and adds the group's launches.
  Unsupported emit(const FusionGroup& fusion, PlanBuilder& plan);

  const Engine* engine;
  Knobs knobs;
};

// A plan's name has a choice for each group, joined by "+". Parsing throws Error (invalid_argument).
std::vector<Choice> parse_plan(std::string_view name);
std::string plan_name(std::span<const Choice> choices);

namespace engines {
extern const Engine hopper_gemm;
extern const Engine hopper_split;
extern const Engine hopper_widen;
extern const Engine mma_gemm;
extern const Engine mma_stream;
extern const Engine general_gemm;
extern const Engine hopper_attention;
extern const Engine hopper_backward;
extern const Engine mma_attention;
extern const Engine mma_backward;
extern const Engine merge;
extern const Engine pointwise;
extern const Engine reduce;
extern const Engine quantize;
extern const Engine cublaslt;
}  // namespace engines

std::span<const Engine* const> all_engines();

}  // namespace kiln
