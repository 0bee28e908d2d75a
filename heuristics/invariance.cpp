// The engines and knobs that are known to leave a row's bits alone. Any that is not listed here counts as
// changing them. test/gpu/constraints_test.cpp holds these lists against the hardware.
#include "heuristics/invariance.h"

#include <algorithm>

namespace kiln {
namespace {

// These decide which thread has an element and how operands travel, but not the order of its sum.
constexpr std::string_view neutral_in_products[] = {
    "m",    "n",    "tile",    "stages", "groups", "warps_m", "warps_n",   "pingpong",  "swap",
    "band", "once", "buffers", "drain",  "retire", "hold",    "cluster_m", "cluster_n", "dependent"};
// Not n: the softmax moves its reference from one block of keys to the next.
constexpr std::string_view neutral_in_attention[] = {"m",        "stages", "q_stages", "warps",
                                                     "resident", "pack",   "schedule", "section",
                                                     "overlap",  "widen",  "once",     "dependent"};

// The two Hopper products share their main loop.
const Engine* arithmetic_of(const Choice& choice) {
  return choice.engine == &engines::hopper_split ? &engines::hopper_gemm : choice.engine;
}

bool is_neutral(const Choice& choice, const FusionGroup& fusion, std::string_view knob) {
  // Other engines may share a stage's depth out among their warps.
  if (knob == "k" && arithmetic_of(choice) == &engines::hopper_gemm) return true;
  std::span<const std::string_view> neutral;
  if (fusion.kind == FusionKind::matmul) neutral = neutral_in_products;
  if (fusion.kind == FusionKind::attention) neutral = neutral_in_attention;
  return std::find(neutral.begin(), neutral.end(), knob) != neutral.end();
}

}  // namespace

Choice unsplit(Choice choice) {
  if (choice.knobs.has("split")) choice.knobs.set("split", 1);
  return choice;
}

bool round_like(const Choice& standard, const FusionGroup& fusion, Choice& choice) {
  if (arithmetic_of(choice) != arithmetic_of(standard)) return false;
  // A knob that an engine lacks is at its preset, as far as the other engine can tell.
  for (const Knob& knob : standard.knobs.domains()) {
    const bool is_unmatched = !is_neutral(standard, fusion, knob.name) && !choice.knobs.has(knob.name);
    if (is_unmatched && standard.knobs[knob.name] != knob.preset) return false;
  }
  for (const Knob& knob : choice.knobs.domains()) {
    if (is_neutral(choice, fusion, knob.name)) continue;
    const int value = standard.knobs.has(knob.name) ? standard.knobs[knob.name] : knob.preset;
    if (value < knob.least || value > knob.most || value % knob.step != 0) return false;
    choice.knobs.set(knob.name, value);
  }
  return true;
}

}  // namespace kiln
