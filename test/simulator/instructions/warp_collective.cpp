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
  const int mode = decoder.take_one_of({"all", "any", "ballot"});
  if (mode < 0) decoder.unknown();
  return [=, predicate = decoder.source(1), members = decoder.source(2), result = decoder.destination()](
             Warp& warp, Mask lanes) {
    if (!warp.converge(members, lanes)) return;
    const Mask all_votes = warp.ballot(predicate);
    for (const int lane : LanesOf(lanes)) {
      const Mask voters = lanes & warp.get(members, lane), votes = all_votes & voters;
      warp.set(result, lane, std::array<u32, 3>{votes == voters, votes != 0, votes}[mode]);
    }
  };
}

Action reduce_lanes(Decoder& decoder) {
  decoder.require({"sync"});
  const Type type = decoder.type();
  return [reduction = Reduction(decoder, type), value = decoder.source(1, type), members = decoder.source(2),
          result = decoder.destination()](Warp& warp, Mask lanes) {
    if (!warp.converge(members, lanes)) return;
    const Lanes<u32> values = warp.read<u32>(value);
    for (const int lane : LanesOf(lanes)) {
      const Mask own = lanes & warp.get(members, lane);
      u64 total = values[first_lane(own)];
      for (const int other : LanesOf(own & (own - 1))) total = reduction(total, values[other]);
      warp.set(result, lane, total);
    }
  };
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

}  // namespace

bool decode_warp_collective(Decoder& decoder) {
  static constexpr Decoder::Maker makers[] = {
      {"shfl", shuffle}, {"vote", vote}, {"redux", reduce_lanes}, {"elect", elect}};
  return decoder.emit_from(makers);
}

}  // namespace kiln::sim
