// Floating-point arithmetic. An approximate instruction gives the exact result, which is within its bound.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>

#include "test/simulator/instructions/lanewise.h"

namespace kiln::sim {
namespace {

// Builds the action of an operation for a type and its modifiers.
class FloatInstruction {
 public:
  explicit FloatInstruction(Decoder& decoder)
      : decoder_(decoder),
        type_(decoder.type()),
        rounding_(decoder.rounding().value_or(Rounding::nearest_even)),
        flushes_(decoder.take("ftz")),
        saturates_(decoder.take("sat")) {}

  // `function` takes Count floats, or doubles.
  template <int Count, class Function>
  Action make(Function function) const {
    if (type_.name == "f32" && type_.count == 1 && !saturates_ && rounding_ == Rounding::nearest_even) {
      return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
        const float least = flushes_ ? std::numeric_limits<float>::min() : 0;
        return lanewise<u32, decltype(Index, 0.F)...>(decoder_, [=](auto... x) {
          const float result = flush(function(flush(x, least)...), least);
          return result == result ? std::bit_cast<u32>(result) : canonical_nan;
        });
      }
      (std::make_index_sequence<Count>());
    }
    return make_slowly(Count, [function](const double* x) {
      return [&]<std::size_t... Index>(std::index_sequence<Index...>) { return function(x[Index]...); }
      (std::make_index_sequence<Count>());
    });
  }

 private:
  static constexpr u32 canonical_nan = 0x7fffffff;

  template <class T>
  static T flush(T x, T least) {
    return std::abs(x) < least ? std::copysign(T{0}, x) : x;
  }

  // In double, and then rounded again. That is exact for a directed rounding, and to nearest for all but fma.
  Action make_slowly(int count, std::function<double(const double*)> function) const {
    const Type type = type_;
    double least = 0;
    if (flushes_)
      least =
          type.bits == 64 ? std::numeric_limits<double>::min() : type.decode(1 << type.format.mantissa_bits);
    Action action =
        each_lane(decoder_, {type, type, type}, [=, *this, function = std::move(function)](const Bits& bits) {
          u64 packed = 0;
          for (int shift = 0; shift < type.total_bits(); shift += type.bits) {
            double x[3];
            for (int i = 0; i < count; ++i) x[i] = flush(type.decode(bits[i] >> shift), least);
            double result = flush(function(x), least);
            if (saturates_) result = result > 0 ? std::min(result, 1.0) : 0;
            packed |= type.encode(result, rounding_) << shift;
          }
          return packed;
        });
    if (rounding_ == Rounding::nearest_even) return action;
    const int mode =
        std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}.at(static_cast<int>(rounding_));
    return [mode, action = std::move(action)](Warp& warp, Mask lanes) {
      std::fesetround(mode);
      action(warp, lanes);
      std::fesetround(FE_TONEAREST);
    };
  }

  Decoder& decoder_;
  Type type_;
  Rounding rounding_;
  bool flushes_, saturates_;
};

// -0 is less than +0. A NaN loses, unless it is to be kept.
template <bool IsMax, class T>
T extremum(T a, T b, bool keeps_nan) {
  const T ordered = a == b ? (std::signbit(a) != IsMax ? a : b) : (a > b) == IsMax ? a : b;
  return std::isnan(a) ? (keeps_nan ? a : b) : std::isnan(b) ? (keeps_nan ? b : a) : ordered;
}

template <bool IsMax>
Action extremum_of_operands(Decoder& decoder, const FloatInstruction& instruction) {
  const bool keeps_nan = decoder.take("NaN");
  if (decoder.operand_count() == 3)
    return instruction.make<2>([=](auto a, auto b) { return extremum<IsMax>(a, b, keeps_nan); });
  return instruction.make<3>([=](auto a, auto b, auto c) {
    return extremum<IsMax>(extremum<IsMax>(a, b, keeps_nan), c, keeps_nan);
  });
}

Action float_operation(Decoder& decoder) {
  const std::string_view name = decoder.name();
  const FloatInstruction instruction(decoder);
  if (name == "add") return instruction.make<2>(std::plus());
  if (name == "sub") return instruction.make<2>(std::minus());
  if (name == "mul") return instruction.make<2>(std::multiplies());
  if (name == "fma" || name == "mad") return instruction.make<3>([](auto... x) { return std::fma(x...); });
  if (name == "neg") return instruction.make<1>(std::negate());
  if (name == "abs") return instruction.make<1>([](auto a) { return std::abs(a); });
  if (name == "copysign") return instruction.make<2>([](auto a, auto b) { return std::copysign(b, a); });
  if (name == "min") return extremum_of_operands<false>(decoder, instruction);
  if (name == "max") return extremum_of_operands<true>(decoder, instruction);

  decoder.ignore({"approx", "full"});
  if (name == "div") return instruction.make<2>(std::divides());
  static constexpr std::pair<std::string_view, double (*)(double)> functions[] = {
      {"rcp", [](double a) { return 1 / a; }},
      {"sqrt", [](double a) { return std::sqrt(a); }},
      {"rsqrt", [](double a) { return 1 / std::sqrt(a); }},
      {"ex2", [](double a) { return std::exp2(a); }},
      {"lg2", [](double a) { return std::log2(a); }},
      {"sin", [](double a) { return std::sin(a); }},
      {"cos", [](double a) { return std::cos(a); }},
      {"tanh", [](double a) { return std::tanh(a); }}};
  for (const auto& entry : functions) {
    if (entry.first != name) continue;
    return instruction.make<1>(
        [function = entry.second]<class T>(T a) { return static_cast<T>(function(a)); });
  }
  decoder.unknown();
}

}  // namespace

bool decode_floating(Decoder& decoder) {
  if (!decoder.type(/*keep=*/true).is_float()) return false;
  decoder.emit(float_operation(decoder));
  return true;
}

}  // namespace kiln::sim
