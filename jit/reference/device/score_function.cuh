// Attention's bias, score function and masks, which are interpreted for each score, and its dropout.
#pragma once

#include "jit/reference/device/elementwise.cuh"

namespace kiln::reference {

// A tensor that the functions read, broadcast to [batch, head, query, key].
struct ScoreLeaf {
  Array values;
  Array integers;  // where it has exact ones
};

// A step, if it is 0 or more; and else the leaf ~operand.
using ScoreOperand = int;

struct ScoreStep {
  enum Kind { score, index, cast, pointwise };

  Kind kind;
  int axis;       // of an index, in the order of ScoreIndex
  Format format;  // of a cast
  Function function;
  int count;  // of operands
  ScoreOperand operands[3];
  bool is_integer;        // it has an exact value too
  bool reads_integer[3];  // for that
  bool is_exact_in_f32;   // its value in f32 comes from those too
};

struct ScoreProgram {
  static constexpr int most_steps = 64;
  static constexpr ScoreOperand absent = most_steps;

  const ScoreStep* steps;  // those that read the score come last
  const ScoreLeaf* leaves;
  int step_count, first_with_score;
  ScoreOperand bias, score_function, masks[2];

  bool changes_scores() const { return bias != absent || score_function != absent; }
};

// The derivative by x, or by y. It is a difference quotient, and so shares no formula with the kernels.
inline double exact_slope(Function function, bool by_y, double x, double y) {
  if (function == Function::add || function == Function::sub)
    return by_y && function == Function::sub ? -1 : 1;
  if (function == Function::mul) return by_y ? x : y;
  if (function == Function::floor) return 0;
  const bool has_pole = function == Function::div || function == Function::log ||
                        function == Function::sqrt || function == Function::rsqrt;
  const double step = 1e-6 * (has_pole ? fmax(fabs(by_y ? y : x), 1e-100) : 1);
  const double dx = by_y ? 0 : step, dy = by_y ? step : 0;
  return (exactly(function, x + dx, y + dy) - exactly(function, x - dx, y - dy)) / (2 * step);
}

inline Bounded slope_of(Function function, bool by_y, Bounded x, Bounded y) {
  const Bounded slope =
      propagate([&](double a, double b) { return exact_slope(function, by_y, a, b); }, x, y);
  if (function == Function::add || function == Function::sub || function == Function::mul) return slope;
  // A kernel makes the others from the hardware's approximations, of which tanh's is the coarsest.
  return in_f32(slope.value, slope.error, 4 * tanh_relative_error, 4 * tanh_relative_error);
}

// One score on its way through a program.
class ScoreEvaluation {
 public:
  // `indices` are in the order of ScoreIndex.
  ScoreEvaluation(const ScoreProgram& program, const i64 (&indices)[5], i64 key_start)
      : program_(program), indices_(indices), key_start_(key_start) {
    run(0, program.first_with_score);
  }

  // 1 or 0, with an error of 1 where a kernel may decide otherwise.
  Bounded is_visible() const {
    Bounded visible{1, 0};
    for (const ScoreOperand mask : program_.masks) {
      if (mask != ScoreProgram::absent) visible = apply(Function::logical_and, visible, term(mask).value);
    }
    return visible;
  }

  struct Term {
    Bounded value, integer;
    Bounded slope;  // by the score
  };

  Term logit(Bounded capped) {
    const bool has_bias = program_.bias != ScoreProgram::absent;
    score_ = {has_bias ? apply(Function::add, capped, term(program_.bias).value) : capped, {}, {1, 0}};
    run(program_.first_with_score, program_.step_count);
    return program_.score_function == ScoreProgram::absent ? score_ : term(program_.score_function);
  }

 private:
  Term term(ScoreOperand operand) const {
    if (operand >= 0) return terms_[operand];
    const auto load = [&](const Array& array) {
      i64 place = key_start_ * array.stride[3];
      for (int axis = 0; axis < 4; ++axis) place += indices_[axis] * array.stride[axis];
      return array.load(place);
    };
    return {load(program_.leaves[~operand].values), load(program_.leaves[~operand].integers), {0, 0}};
  }

  // Its copies would take seconds to compile.
  KILN_NOT_INLINED void run(int first, int end) {
    KILN_ROLLED
    for (int i = first; i < end; ++i) terms_[i] = result_of(program_.steps[i]);
  }

  Term result_of(const ScoreStep& step) const {
    if (step.kind == ScoreStep::score) return score_;
    if (step.kind == ScoreStep::index) {
      const auto index = static_cast<double>(indices_[step.axis]);
      return {{static_cast<float>(index), 0}, {index, 0}, {0, 0}};
    }
    Term in[3] = {};
    Bounded exact[3] = {};
    for (int i = 0; i < step.count; ++i) {
      in[i] = term(step.operands[i]);
      exact[i] = step.reads_integer[i] ? in[i].integer : in[i].value;
    }
    if (step.kind == ScoreStep::cast) return {rounded(in[0].value, step.format), {}, in[0].slope};
    if (step.function == Function::select) {
      return {select(in[0].value, in[1].value, in[2].value), select(exact[0], exact[1], exact[2]),
              select(in[0].value, in[1].slope, in[2].slope)};
    }
    if (step.is_exact_in_f32) {
      const Bounded result = apply(step.function, exact[0], exact[1]);
      const bool divides = step.function == Function::floor_div;
      return {result, divides ? apply_to_integers(step.function, exact[0], exact[1]) : result, {0, 0}};
    }
    Term result{apply(step.function, in[0].value, in[1].value), {}, {0, 0}};
    if (step.is_integer) result.integer = apply_to_integers(step.function, exact[0], exact[1]);
    for (int i = 0; i < step.count; ++i) {
      if (in[i].slope.value == 0 && in[i].slope.error == 0) continue;
      const Bounded part = times(slope_of(step.function, i == 1, in[0].value, in[1].value), in[i].slope);
      result.slope = apply(Function::add, result.slope, part);
    }
    return result;
  }

  const ScoreProgram& program_;
  const i64 (&indices_)[5];
  i64 key_start_;
  Term score_{};
  Term terms_[ScoreProgram::most_steps];
};

// Philox2x32 with 7 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2,
// 3". The first word of the counter and of the result is the upper half.
constexpr u64 philox(u64 counter, u32 key) {
  for (int round = 0; round < 7; ++round, key += 0x9e3779b9) {
    const u64 product = (counter >> 32) * 0xd256d193;
    counter = ((product >> 32 ^ key ^ counter) & 0xffffffff) << 32 | (product & 0xffffffff);
  }
  return counter;
}

// The 16 bits that decide on one probability. docs/attention.md gives the rule.
constexpr u32 dropout_draw(u32 seed_0, u32 seed_1, u32 batch_head, u32 query, u32 key) {
  const u64 stream = philox(u64{batch_head} << 32 | seed_1, seed_0);
  const u64 draws = philox(u64{query & ~8U} << 32 | ((key & ~8U) ^ static_cast<u32>(stream)), stream >> 32);
  return draws >> ((query & 8) != 0 ? 0 : 32) >> ((key & 8) != 0 ? 16 : 0) & 0xffff;
}

}  // namespace kiln::reference
