// Makes an instruction of a function of one lane's operands.
#pragma once

#include <utility>

#include "test/simulator/warp.h"

namespace kiln::sim {

template <class T>
Type type_of() {
  if constexpr (std::is_floating_point_v<T>) return type_named(sizeof(T) == 8 ? "f64" : "f32");
  return type_named(sizeof(T) == 8 ? "b64" : "b32");
}

template <class Result, class... Sources, class Function, std::size_t... Index>
Action lanewise_action(Decoder& decoder, Function function, std::index_sequence<Index...> /*indices*/) {
  if (decoder.operand_count() <= sizeof...(Sources)) decoder.unknown();
  const std::array sources{decoder.source(Index + 1, type_of<Sources>())...};
  return [sources, to = decoder.destination(), function](Warp& warp, Mask lanes) {
    const std::tuple<Lanes<Sources>...> operands{warp.read<Sources>(sources[Index])...};
    Lanes<Result> results;
    for (int lane = 0; lane < warp_size; ++lane)
      results[lane] = static_cast<Result>(function(std::get<Index>(operands)[lane]...));
    warp.write(to, lanes, results);
  };
}

// For "op d, a, b...". The function also runs in inactive lanes, on any bits, so that the loop vectorises.
template <class Result, class... Sources, class Function>
Action lanewise(Decoder& decoder, Function function) {
  return lanewise_action<Result, Sources...>(decoder, function, std::index_sequence_for<Sources...>());
}

// The same for instructions that are rare, or that come in many types: one lane at a time, on raw bits.
using Bits = std::array<u64, 4>;
inline Action each_lane(Decoder& decoder, std::initializer_list<Type> types,
                        std::function<u64(const Bits&)> function) {
  std::vector<Register> sources;
  for (const Type& type : types) {
    if (sources.size() + 1 < decoder.operand_count())
      sources.push_back(decoder.source(sources.size() + 1, type));
  }
  return [sources, to = decoder.destination(), function = std::move(function)](Warp& warp, Mask lanes) {
    Bits operands{};
    for (const int lane : LanesOf(lanes)) {
      for (std::size_t i = 0; i < sources.size(); ++i) operands[i] = warp.get(sources[i], lane);
      warp.set(to, lane, function(operands));
    }
  };
}

// Calls `visit` with a value of the C++ type for this integer type.
template <class Visit>
Action with_integer(const Decoder& decoder, const Type& type, Visit visit) {
  const bool is_signed = type.kind == Type::signed_integer;
  if (type.bits == 16) return is_signed ? visit(i16{0}) : visit(u16{0});
  if (type.bits == 32) return is_signed ? visit(i32{0}) : visit(u32{0});
  if (type.bits == 64) return is_signed ? visit(i64{0}) : visit(u64{0});
  decoder.unknown();
}

// For operations whose low bits depend on neither the sign nor higher bits.
template <class Visit>
Action with_word(const Type& type, Visit visit) {
  return type.total_bits() == 64 ? visit(u64{0}) : visit(u32{0});
}

}  // namespace kiln::sim
