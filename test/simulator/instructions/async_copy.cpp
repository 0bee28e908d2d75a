// cp.async, and TMA's bulk copies with and without a tensor map. The bytes move as a copy is issued; races.h
// says why a kernel still cannot rely on that.
#include <cuda.h>

#include <algorithm>

#include "test/simulator/grid.h"
#include "test/simulator/instructions/reduction.h"
#include "test/simulator/tensor_map.h"

namespace kiln::sim {
namespace {

constexpr u32 chunk_bytes = 16;

// commit_group and wait_group. Null if the instruction is neither.
Action group_operation(Decoder& decoder, AsyncQueue Warp::*queue) {
  if (decoder.take("commit_group")) return [=](Warp& warp, Mask lanes) { (warp.*queue).commit(lanes); };
  if (!decoder.take("wait_group")) return {};
  decoder.ignore({"read"});
  return [=, pending = decoder.immediate(0)](Warp& warp, Mask lanes) {
    warp.clock.advance((warp.*queue).wait(lanes, pending));
  };
}

// cp.async [to], [from], size; then either how many bytes to read, or a predicate that says to read none.
Action copy_async(Decoder& decoder) {
  const bool has_policy = decoder.take("L2::cache_hint");
  decoder.ignore_cache_hints();
  const Address to = decoder.address(0, decoder.space()), from = decoder.address(1, decoder.space());
  const auto size = static_cast<u32>(decoder.immediate(2));
  const bool is_limited = decoder.operand_count() > (has_policy ? 4 : 3);
  const Register limit = decoder.source(is_limited ? 3 : 2);
  const bool by_predicate = is_limited && decoder.operand(3).kind == Operand::name &&
                            decoder.symbol(decoder.operand(3)).type.kind == Type::predicate;
  return [=](Warp& warp, Mask lanes) {
    const Mask ignoring = by_predicate ? warp.ballot(limit) : 0;
    for (const int lane : LanesOf(lanes)) {
      const u64 valid = by_predicate ? ((ignoring >> lane & 1) != 0 ? 0 : size) : warp.get(limit, lane);
      if (valid > size) fault("it reads {} bytes for a copy of {}", valid, size);
      u8* data = warp.access_shared(warp.locate_shared(to, lane, size), size, warp.copies.issue(), true);
      std::memset(data, 0, size);
      if (valid == 0) continue;
      check_alignment(warp.effective(from, lane), size);
      std::memcpy(data, warp.access_global(warp.effective(from, lane), valid, false), valid);
    }
  };
}

Action arrive_after_copies(Decoder& decoder) {
  decoder.require({"arrive", "noinc", "b64"});
  return [address = decoder.address(0, decoder.space())](Warp& warp, Mask lanes) {
    const Epoch copied = warp.copies.flush();
    for (const int lane : LanesOf(lanes)) {
      Mbarrier& barrier = warp.mbarrier(warp.locate_shared(address, lane, sizeof(u64)));
      warp.grid.complete_sometime(warp, warp.block, [&barrier, copied] {
        barrier.gathered.advance(copied);
        barrier.arrive(1);
      });
    }
  };
}

// The side of a bulk copy that is in global memory, as one lane names it: a run of bytes, or a box of a
// tensor.
class GlobalSide {
 public:
  GlobalSide(u64 address, u32 bytes)
      : map_{.address = address, .element_bytes = 1, .rank = 1, .swizzle_bytes = chunk_bytes} {
    check_alignment(address, chunk_bytes);
    if (bytes % chunk_bytes != 0) fault("a bulk copy of {} bytes is not a multiple of 16", bytes);
    map_.extents[0] = row_bytes_ = bytes;
  }

  GlobalSide(const TensorMap& map, const std::array<i64, 5>& corner) : map_(map), corner_(corner) {
    row_bytes_ = map.box[0] * map.element_bytes;
    for (int axis = 1; axis < map.rank; ++axis) rows_ *= map.box[axis];
    if (corner[0] * map.element_bytes % chunk_bytes != 0)
      fault("the box starts at element {} of a row, which is not a multiple of 16 bytes", corner[0]);
    if (map.swizzle_bytes != chunk_bytes && map.swizzle_bytes != row_bytes_)
      fault("the simulator does not know the layout of a box that is narrower than its swizzle");
  }

  u32 bytes() const { return rows_ * row_bytes_; }
  bool starts_outside() const { return *std::min_element(corner_.begin(), corner_.end()) < 0; }

  // Calls visit(global, offset in shared memory, bytes) for each chunk that has bytes inside the tensor. An
  // H100 stores the whole of a row's last chunk, though the ISA promises to write nothing outside the tensor.
  template <class Visit>
  void for_each_chunk(Warp& warp, u32 shared_offset, bool writes, Visit visit) const {
    const i64 start = corner_[0] * map_.element_bytes, first = std::max<i64>(start, 0);
    i64 end = std::min<i64>(start + row_bytes_, static_cast<i64>(map_.extents[0] * map_.element_bytes));
    if (writes) end = (end + chunk_bytes - 1) / chunk_bytes * chunk_bytes;
    for (u32 row = 0; row < rows_ && first < end; ++row) {
      const std::optional<u64> address = row_address(row);
      if (!address) continue;
      u8* global = warp.access_global(*address + first, end - first, writes);
      for (i64 at = first; at < end; at += chunk_bytes) {
        visit(global + (at - first),
              swizzle(shared_offset + row * row_bytes_ + (at - start), map_.swizzle_bytes),
              static_cast<u32>(std::min<i64>(end - at, chunk_bytes)));
      }
    }
  }

 private:
  std::optional<u64> row_address(u32 row) const {
    u64 address = map_.address;
    for (int axis = 1; axis < map_.rank; row /= map_.box[axis++]) {
      const i64 index = corner_[axis] + row % map_.box[axis];
      if (index < 0 || static_cast<u64>(index) >= map_.extents[axis]) return std::nullopt;
      address += index * map_.strides[axis];
    }
    return address;
  }

  TensorMap map_;
  std::array<i64, 5> corner_{};
  u32 row_bytes_ = 0, rows_ = 1;
};

// [address] and a size in operand 2, or [map, {coordinates}].
class GlobalOperand {
 public:
  GlobalOperand(Decoder& decoder, std::size_t index, bool is_tensor)
      : address_(decoder.address(index, is_tensor ? Space::generic : Space::global)) {
    if (is_tensor) {
      coordinates_ = decoder.sources(decoder.operand(index).items.at(1), type_named("s32"));
    } else {
      bytes_ = decoder.source(2);
    }
  }

  u32 shared_align() const { return coordinates_.empty() ? chunk_bytes : 128; }

  GlobalSide resolve(Warp& warp, int lane) const {
    if (coordinates_.empty())
      return {warp.effective(address_, lane), static_cast<u32>(warp.get(bytes_, lane))};
    TensorMap map;
    std::memcpy(&map, warp.access(address_, lane, sizeof(CUtensorMap), false), sizeof map);
    if (map.mark != TensorMap::valid) fault("the tensor map was never encoded");
    if (map.rank != coordinates_.size())
      fault("the tensor map has {} axes, not {}", map.rank, coordinates_.size());
    std::array<i64, 5> corner{};
    for (int axis = 0; axis < map.rank; ++axis)
      corner[axis] = static_cast<i32>(warp.get(coordinates_[axis], lane));
    return {map, corner};
  }

 private:
  Address address_;
  Register bytes_;
  std::vector<Register> coordinates_;
};

// Zeros stand for what lies outside the tensor, and count towards the mbarrier's bytes.
void load_into(Warp& warp, const GlobalSide& source, SharedPlace to, SharedPlace signalled) {
  Mbarrier& barrier = warp.mbarrier(signalled);
  const Epoch epoch = barrier.start_copy();
  std::memset(warp.access_shared(to, source.bytes(), epoch, true, true), 0, source.bytes());
  source.for_each_chunk(warp, to.offset, false, [&](const u8* global, u32 offset, u32 bytes) {
    std::memcpy(to.block.shared_bytes(offset, bytes), global, bytes);
  });
  warp.grid.complete_sometime(warp, signalled.block, [&barrier, epoch, bytes = source.bytes()] {
    barrier.finish_copy(epoch, bytes);
  });
}

Action bulk_load(Decoder& decoder, Space space, bool is_tensor) {
  decoder.require({"global", "mbarrier::complete_tx::bytes"});
  const GlobalOperand from(decoder, 1, is_tensor);
  const std::size_t next = is_tensor ? 2 : 3;
  const Address to = decoder.address(0, space), barrier = decoder.address(next, space);
  const std::optional<Register> receivers =
      decoder.take("multicast::cluster") ? std::optional(decoder.source(next + 1)) : std::nullopt;
  return [=](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) {
      const GlobalSide source = from.resolve(warp, lane);
      const SharedPlace place = warp.locate_shared(to, lane, from.shared_align());
      const SharedPlace signalled = warp.locate_shared(barrier, lane, sizeof(u64));
      if (&place.block != &signalled.block) fault("the mbarrier is not in the block that gets the bytes");
      const Mask ranks = receivers ? static_cast<u16>(warp.get(*receivers, lane)) : 1U << place.block.rank;
      for (const std::size_t rank : LanesOf(ranks)) {
        if (rank >= warp.block.cluster.blocks.size())
          fault("the cluster has no block {} to multicast to", rank);
        Block& receiver = warp.block.cluster.blocks[rank];
        load_into(warp, source, {receiver, place.offset}, {receiver, signalled.offset});
      }
    }
  };
}

Action bulk_store(Decoder& decoder, bool is_tensor, bool reduces) {
  decoder.require({"shared::cta", "bulk_group"});
  const GlobalOperand to(decoder, 0, is_tensor);
  std::optional<Reduction> reduction;
  if (reduces) reduction.emplace(decoder, decoder.type());
  return [=, from = decoder.address(1, Space::shared)](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) {
      const GlobalSide destination = to.resolve(warp, lane);
      if (destination.starts_outside()) fault("a box that is stored cannot start at a negative coordinate");
      const SharedPlace place = warp.locate_shared(from, lane, to.shared_align());
      warp.access_shared(place, destination.bytes(), warp.bulk_copies.issue(), false, true);
      destination.for_each_chunk(warp, place.offset, true, [&](u8* global, u32 offset, u32 bytes) {
        const u8* shared = place.block.shared_bytes(offset, bytes);
        if (!reduction) return static_cast<void>(std::memcpy(global, shared, bytes));
        for (u32 at = 0, size = reduction->type.total_bits() / 8; at < bytes; at += size)
          store_bits(global + at, size,
                     (*reduction)(load_bits(global + at, size), load_bits(shared + at, size)));
      });
    }
    ++warp.grid.progress;
  };
}

Action bulk_operation(Decoder& decoder) {
  if (Action action = group_operation(decoder, &Warp::bulk_copies)) return action;
  const bool is_tensor = decoder.take("tensor");
  decoder.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "L2::cache_hint"});
  if (decoder.take("prefetch")) {
    decoder.require({"L2", "global"});
    if (is_tensor)
      return [from = GlobalOperand(decoder, 0, true)](Warp& warp, Mask lanes) {
        for (const int lane : LanesOf(lanes)) from.resolve(warp, lane);
      };
    return [from = decoder.address(0, Space::global), bytes = decoder.source(1)](Warp& warp, Mask lanes) {
      for (const int lane : LanesOf(lanes))
        check_alignment(warp.effective(from, lane) | warp.get(bytes, lane), chunk_bytes);
    };
  }
  const Space to = decoder.space();
  return to == Space::global ? bulk_store(decoder, is_tensor, decoder.take("reduce"))
                             : bulk_load(decoder, to, is_tensor);
}

Action copy_operation(Decoder& decoder) {
  decoder.require({"async"});
  if (decoder.take("bulk")) return bulk_operation(decoder);
  if (decoder.take("mbarrier")) return arrive_after_copies(decoder);
  if (Action action = group_operation(decoder, &Warp::copies)) return action;
  if (!decoder.take("wait_all")) return copy_async(decoder);
  return [](Warp& warp, Mask lanes) {
    warp.copies.commit(lanes);
    warp.clock.advance(warp.copies.wait(lanes, 0));
  };
}

}  // namespace

bool decode_async_copy(Decoder& decoder) {
  static constexpr Decoder::Maker makers[] = {{"cp", copy_operation}};
  return decoder.emit_from(makers);
}

}  // namespace kiln::sim
