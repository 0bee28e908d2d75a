// Loads, stores, atomics and the hints about caches.
#include "test/simulator/grid.h"
#include "test/simulator/instructions/lanewise.h"
#include "test/simulator/instructions/reduction.h"

namespace kiln::sim {
namespace {

// Whether the access is a strong one. Warps take turns, so every access is sequentially consistent.
bool take_semantics(Decoder& decoder) {
  decoder.ignore_scope();
  decoder.ignore_cache_hints();
  decoder.ignore({"weak", "v2", "v4", "v8"});
  return decoder.take_one_of({"volatile", "relaxed", "acquire", "release", "acq_rel"}) >= 0;
}

void poll_memory(Warp& warp, const Address& address, Mask lanes) {
  const u64 place = warp.effective(address, first_lane(lanes));
  const bool is_global = address.space == Space::global || address.space == Space::generic;
  warp.poll(
      place, [place] { return fmt::format("the value at {:#x} to change", place); }, is_global);
}

Action load(Decoder& decoder) {
  const bool is_strong = take_semantics(decoder);
  const Type type = decoder.type();
  const Address address = decoder.address(1, decoder.space());
  const std::vector<Register> results = decoder.destinations();
  const u32 size = type.total_bits() / 8;
  return [=](Warp& warp, Mask lanes) {
    if (is_strong) poll_memory(warp, address, lanes);
    for (const int lane : LanesOf(lanes)) {
      const u8* data = warp.access(address, lane, size * results.size(), false, is_strong);
      for (const Register& result : results) {
        const u64 bits = load_bits(data, size);
        warp.set(result, lane, type.kind == Type::signed_integer ? type.extend(bits) : bits);
        data += size;
      }
    }
  };
}

// st.async [place], value, [mbarrier]. Its signal releases what the warp has done before.
Action store_async(Decoder& decoder) {
  decoder.require({"weak", "mbarrier::complete_tx::bytes", "f32"});
  const Space space = decoder.space();
  const Address to = decoder.address(0, space), signalled = decoder.address(2, space);
  return [=, value = decoder.sources(decoder.operand(1), type_named("f32")).at(0)](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) {
      const SharedPlace place = warp.locate_shared(to, lane, sizeof(float));
      const SharedPlace signal = warp.locate_shared(signalled, lane, sizeof(u64));
      if (&place.block != &signal.block) fault("the mbarrier is not in the block that gets the bytes");
      Mbarrier& barrier = warp.mbarrier(signal);
      const Epoch epoch = barrier.start_copy();
      store_bits(warp.access_shared(place, sizeof(float), epoch, true), sizeof(float), warp.get(value, lane));
      barrier.gathered.join(warp.clock);
      warp.grid.complete_sometime(warp, place.block,
                                  [&barrier, epoch] { barrier.finish_copy(epoch, sizeof(float)); });
    }
    warp.tick();
  };
}

Action store(Decoder& decoder) {
  if (decoder.take("async")) return store_async(decoder);
  const bool is_strong = take_semantics(decoder);
  const Type type = decoder.type();
  const Address address = decoder.address(0, decoder.space());
  const std::vector<Register> values = decoder.sources(decoder.operand(1), type);
  const u32 size = type.total_bits() / 8;
  return [=](Warp& warp, Mask lanes) {
    u64 changes = 0;
    for (const int lane : LanesOf(lanes)) {
      u8* data = warp.access(address, lane, size * values.size(), true, is_strong);
      for (const Register& value : values) {
        changes |= load_bits(data, size) ^ low_bits(warp.get(value, lane), type.total_bits());
        store_bits(data, size, warp.get(value, lane));
        data += size;
      }
    }
    if (changes != 0 && address.space != Space::local) ++warp.grid.progress;
  };
}

// atom, and red, which returns nothing.
Action atomic(Decoder& decoder) {
  take_semantics(decoder);
  const std::size_t first = decoder.name() == "atom" ? 1 : 0;
  const Type type = decoder.type();
  const Address address = decoder.address(first, decoder.space());
  const std::vector<Register> values = decoder.sources(decoder.operand(first + 1), type);
  const std::vector<Register> results =
      first == 1 ? decoder.destinations() : std::vector<Register>(values.size());
  const Reduction reduction(decoder, type);
  const u32 size = type.total_bits() / 8;
  return [=](Warp& warp, Mask lanes) {
    if (first == 1) poll_memory(warp, address, lanes);
    for (const int lane : LanesOf(lanes)) {
      u8* data = warp.access(address, lane, size * values.size(), true, true);
      for (std::size_t i = 0; i < values.size(); ++i, data += size) {
        const u64 old = load_bits(data, size), value = low_bits(warp.get(values[i], lane), type.total_bits());
        store_bits(data, size, reduction(old, value));
        warp.set(results[i], lane, old);
        if (load_bits(data, size) != old) ++warp.grid.progress;
      }
    }
  };
}

// The same offset in the shared memory of another block of the cluster.
Action map_address(Decoder& decoder) {
  decoder.space();
  const Type type = decoder.type();
  return each_lane(decoder, {type, type_of<u32>()}, [](const Bits& x) {
    return (x[0] >> 32 << 32) + x[1] * shared_window_bytes + x[0] % shared_window_bytes;
  });
}

// A prefetch of any address is harmless.
Action prefetch(Decoder& decoder) {
  decoder.space();
  decoder.ignore_cache_hints();
  decoder.ignore({"L1", "L2", "tensormap"});
  return [](Warp&, Mask) {};
}

Action create_policy(Decoder& decoder) {
  decoder.ignore_cache_hints();
  decoder.require({"fractional", "b64"});
  return each_lane(decoder, {}, [](const Bits&) { return 0; });
}

}  // namespace

bool decode_memory(Decoder& decoder) {
  static constexpr Decoder::Maker makers[] = {{"ld", load},
                                              {"st", store},
                                              {"atom", atomic},
                                              {"red", atomic},
                                              {"mapa", map_address},
                                              {"prefetch", prefetch},
                                              {"createpolicy", create_policy}};
  return decoder.emit_from(makers);
}

}  // namespace kiln::sim
