// Instructions that exchange values among a warp's lanes.
#include "test/simulator/instructions/reduction.h"
#include "test/simulator/warp.h"

namespace kiln::sim {
namespace {

// shfl.sync.MODE d|p, a, b, c, members
Action shuffle(Decoder& decoder) {
  enum Mode { up, down, butterfly, indexed };
  decoder.require({"sync", "b32"});
  const int mode = decoder.take_one_of({"up", "down", "bfly", "idx"});
  if (mode < 0) decoder.unknown();
  return [=, a = decoder.source(1), b = decoder.source(2), c = decoder.source(3), members = decoder.source(4),
          results = decoder.destination_pair()](Warp& warp, Mask lanes) {
    if (!warp.converge(members, lanes)) return;
    const Lanes<u32> values = warp.read<u32>(a);
    for (const int lane : LanesOf(lanes)) {
      const int operand = static_cast<int>(warp.get(b, lane) % 32),
                clamp = static_cast<int>(warp.get(c, lane) % 32);
      const int segment = static_cast<int>(warp.get(c, lane) >> 8 & 31);
      const int bound = (lane & segment) | (clamp & ~segment);
      int from = std::array{lane - operand, lane + operand, lane ^ operand,
                            (lane & segment) | (operand & ~segment)}[mode];
      const bool in_range = mode == up ? from >= bound : from <= bound;
      if (!in_range) from = lane;
      // The value of a lane that does not take part is undefined.
      warp.set(results.first, lane, (lanes >> from & 1) != 0 ? values[from] : ~u32{0});
      warp.set(results.second, lane, in_range);
    }
  };
}

Action vote(Decoder& decoder) {
  decoder.require({"sync"});
  decoder.type();
  const int mode = decoder.take_one_of({"all", "any", "uni", "ballot"});
  if (mode < 0) decoder.unknown();
  return [=, predicate = decoder.source(1), members = decoder.source(2), result = decoder.destination()](
             Warp& warp, Mask lanes) {
    if (!warp.converge(members, lanes)) return;
    const Mask all_votes = warp.ballot(predicate);
    for (const int lane : LanesOf(lanes)) {
      const Mask voters = lanes & warp.get(members, lane), votes = all_votes & voters;
      warp.set(result, lane,
               std::array<u32, 4>{votes == voters, votes != 0, votes == voters || votes == 0, votes}[mode]);
    }
  };
}

// Each lane's result is a function of its own value and, in turn, those of its members.
template <class Fold>
Action fold_members(Decoder& decoder, const Type& type, Fold fold) {
  decoder.require({"sync"});
  return [=, value = decoder.source(1, type), members = decoder.source(2), result = decoder.destination()](
             Warp& warp, Mask lanes) {
    if (!warp.converge(members, lanes)) return;
    Lanes<u64> values;
    for (const int lane : LanesOf(lanes)) values[lane] = warp.get(value, lane);
    for (const int lane : LanesOf(lanes))
      warp.set(result, lane, fold(values, lane, lanes & warp.get(members, lane)));
  };
}

Action reduce_lanes(Decoder& decoder) {
  const Type type = decoder.type();
  return fold_members(decoder, type,
                      [reduction = Reduction(decoder, type)](const Lanes<u64>& values, int, Mask members) {
                        u64 total = values[first_lane(members)];
                        for (const int other : LanesOf(members & (members - 1)))
                          total = reduction(total, values[other]);
                        return total;
                      });
}

Action match_lanes(Decoder& decoder) {
  decoder.require({"any"});
  return fold_members(decoder, decoder.type(), [](const Lanes<u64>& values, int lane, Mask members) {
    Mask same = 0;
    for (const int other : LanesOf(members)) same |= Mask{values[other] == values[lane]} << other;
    return same;
  });
}

// The same members always elect the same lane.
Action elect(Decoder& decoder) {
  decoder.require({"sync"});
  return [members = decoder.source(1), results = decoder.destination_pair()](Warp& warp, Mask lanes) {
    if (!warp.converge(members, lanes)) return;
    for (const int lane : LanesOf(lanes)) {
      const int leader = first_lane(lanes & warp.get(members, lane));
      warp.set(results.first, lane, leader);
      warp.set(results.second, lane, lane == leader);
    }
  };
}

Action active_mask(Decoder& decoder) {
  decoder.require({"b32"});
  return [result = decoder.destination()](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) warp.set(result, lane, lanes);
  };
}

}  // namespace

bool decode_warp_collective(Decoder& decoder) {
  static constexpr Decoder::Maker makers[] = {{"shfl", shuffle},       {"vote", vote},
                                              {"redux", reduce_lanes}, {"match", match_lanes},
                                              {"elect", elect},        {"activemask", active_mask}};
  return decoder.emit_from(makers);
}

}  // namespace kiln::sim
