// SM100's tensor cores, with 128 rows in each block. As with the other asynchronous instructions, data moves
// as one is issued; tensor_memory.h says why a kernel still cannot rely on that.
#include <algorithm>

#include "test/simulator/grid.h"
#include "test/simulator/instructions/matrix_operands.h"

namespace kiln::sim {
namespace {

constexpr int block_rows = TensorMemory::lanes;
constexpr int quarter_lanes = 32;

// The warp's own block, or the two of its pair.
class CtaGroup {
 public:
  explicit CtaGroup(Decoder& decoder) : size_(1 + decoder.take_one_of({"cta_group::1", "cta_group::2"})) {
    if (size_ == 0) decoder.unknown();
  }

  int size() const { return size_; }
  Block& member(Warp& warp, int index) const {
    Block& block = find(warp, index);
    if (block.live_warps == 0) fault("it works with {}, which has exited", block.name());
    return block;
  }
  // The other block of a pair, even if it has exited. Without a pair, the warp's own.
  Block& peer(Warp& warp) const { return find(warp, static_cast<int>(warp.block.rank + 1) % size_); }

 private:
  Block& find(Warp& warp, int index) const {
    warp.block.tensor_memory.use_group(size_);
    const std::size_t rank = warp.block.rank / size_ * size_ + index;
    if (rank >= warp.block.cluster.blocks.size()) fault("the cluster has no block {} to pair with", rank);
    return warp.block.cluster.blocks[rank];
  }

  int size_;
};

[[noreturn]] void report_race(Warp& warp, Block& block, Cell first, std::string_view what,
                              const TensorAccess& earlier) {
  fault("a race on tensor memory at ({}, {}) of {}: {} this {} after the {} by {}, at {}", first.row,
        first.column, block.name(),
        warp.clock.has_seen(earlier.epoch) ? "no tcgen05.fence::after_thread_sync orders" : "nothing orders",
        what, earlier.writes() ? "write" : "read", block.cluster.describe_actor(earlier.epoch.actor),
        warp.grid.program.describe(warp.grid.program.instructions[earlier.pc]));
}

void record(Warp& warp, Block& block, Cell first, Cell extents, const TensorAccess& access) {
  const bool by_whole_warp = access.kind == TensorAccess::load || access.kind == TensorAccess::store;
  const Clock& clock = by_whole_warp ? warp.tensor.clock : warp.tensor.issuer_clock();
  if (const auto earlier = block.tensor_memory.record(first, extents, access, clock))
    report_race(warp, block, first, access.writes() ? "write" : "read", *earlier);
}

// Whether the whole warp is here, and in a pair, one of the other block too. If not, it stalls.
bool meet(Warp& warp, Mask lanes, const CtaGroup& group, TensorMemory::Collective kind) {
  if (!warp.converge()) return false;
  require_whole_warp(lanes);
  if (group.size() == 2 && !warp.clock.has_seen(start_of_cluster))
    fault("no barrier.cluster has shown that the other block of its pair has started");
  int& own = warp.block.tensor_memory.collectives[kind];
  if (!warp.tensor.awaits_peer) {
    ++own;
    ++warp.grid.progress;
  }
  // The first warp may or may not wait for the second. Waiting shows a deadlock; going on, an early exit.
  const bool waits = kind == TensorMemory::alloc || warp.block.cluster.index % 2 == 0;
  warp.tensor.awaits_peer = group.peer(warp).tensor_memory.collectives[kind] < own && waits;
  if (warp.tensor.awaits_peer)
    warp.stall([] { return std::string("a warp of the other block of its pair"); });
  return !warp.tensor.awaits_peer;
}

// tcgen05.alloc [slot], columns
Action allocate(Decoder& decoder) {
  decoder.require({"sync", "aligned", "b32"});
  return [group = CtaGroup(decoder), slot = decoder.address(0, decoder.space()), count = decoder.source(1)](
             Warp& warp, Mask lanes) {
    if (!meet(warp, lanes, group, TensorMemory::alloc)) return;
    const int first = warp.block.tensor_memory.allocate(warp.get_uniform(count, lanes));
    store_bits(warp.access(slot, 0, sizeof(u32), true), sizeof(u32), first);
  };
}

// tcgen05.dealloc address, columns. The next owner may write them at once, in both blocks of a pair.
Action deallocate(Decoder& decoder) {
  decoder.require({"sync", "aligned", "b32"});
  return [group = CtaGroup(decoder), address = decoder.source(0), count = decoder.source(1)](Warp& warp,
                                                                                             Mask lanes) {
    if (!meet(warp, lanes, group, TensorMemory::dealloc)) return;
    const auto first = static_cast<u32>(warp.get_uniform(address, lanes));
    const auto columns = static_cast<int>(warp.get_uniform(count, lanes));
    warp.block.tensor_memory.free(first, columns);
    for (Block* block : {&warp.block, &group.peer(warp)}) {
      const Cell corner = TensorMemory::locate(first);
      if (const auto earlier = block->tensor_memory.find_pending(corner.column, columns, warp.tensor.clock))
        report_race(warp, *block, corner, "deallocation", *earlier);
    }
  };
}

Action relinquish(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  return [group = CtaGroup(decoder)](Warp& warp, Mask lanes) {
    if (meet(warp, lanes, group, TensorMemory::relinquish_permit)) warp.block.tensor_memory.relinquish();
  };
}

// tcgen05.ld {registers}, [address]; and tcgen05.st [address], {registers}
Action transfer(Decoder& decoder, bool stores) {
  decoder.require({"sync", "aligned", "b32"});
  const int shape_index = decoder.take_one_of({"16x128b", "16x256b"});
  if (shape_index < 0 || decoder.take_prefixed("x").empty()) decoder.unknown();
  const auto shape = static_cast<TransferShape>(shape_index);
  const Address address = decoder.address(stores ? 0 : 1, Space::generic);
  const std::vector<Register> words =
      stores ? decoder.sources(decoder.operand(1), type_named("b32")) : decoder.destinations();
  const Cell last = transfer_cell(shape, warp_size - 1, static_cast<int>(words.size()) - 1);
  return [=](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    const Cell first = TensorMemory::locate(warp.get_uniform(address.base, lanes) + address.offset);
    const int quarter = warp.index % 4;
    if (first.row / quarter_lanes != quarter || (first.row + last.row) / quarter_lanes != quarter)
      fault("it reaches from lane {} of tensor memory, but has only the 32 from {}", first.row, quarter * 32);
    AsyncQueue& queue = stores ? warp.tensor.stores : warp.tensor.loads;
    record(warp, warp.block, first, {last.row + 1, last.column + 1},
           {stores ? TensorAccess::store : TensorAccess::load, queue.issue(), warp.pc()});
    for (int r = 0; r < std::ssize(words); ++r) {
      for (int thread = 0; thread < warp_size; ++thread) {
        const Cell cell = transfer_cell(shape, thread, r);
        u32& word = warp.block.tensor_memory.at(first.row + cell.row, first.column + cell.column);
        if (stores) word = warp.get(words[r], thread);
        if (!stores) warp.set(words[r], thread, word);
      }
    }
  };
}

Action wait_for_transfers(Decoder& decoder, bool stores) {
  decoder.require({"sync", "aligned"});
  return [=](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    const Epoch done = (stores ? warp.tensor.stores : warp.tensor.loads).flush();
    warp.tensor.clock.advance(done);
    warp.tensor.partial_clock.advance(done);
  };
}

// A commit covers only its own thread's operations, so one thread must issue them all.
int issuing_lane(Warp& warp, Mask lanes) {
  const int lane = first_lane(lanes);
  if (std::popcount(lanes) != 1 || std::exchange(warp.tensor.issuer, lane).value_or(lane) != lane)
    fault("more than one of the warp's threads issue tcgen05.mma, tcgen05.cp or tcgen05.commit");
  return lane;
}

void check_shared_descriptor(u64 descriptor) {
  // Outside the address, the two offsets and the swizzles of 16-byte atoms, only bit 46 is set.
  constexpr u64 fields = 0xc000'3fff'3fff'3fff;
  if ((descriptor & ~fields) != u64{1} << 46)
    fault("{:#018x} is not a shared memory descriptor that the simulator knows", descriptor);
  // A base offset of 0 says that the swizzle's pattern, eight rows long, starts at a multiple of its size.
  const MatrixDescriptor matrix(descriptor);
  const u32 pattern_bytes = 8 * matrix.span;
  if (matrix.span != MatrixDescriptor::chunk_bytes &&
      (matrix.start % pattern_bytes >= matrix.span || matrix.stride % pattern_bytes != 0)) {
    fault("the swizzled tile of the descriptor {:#018x} is not aligned to {} bytes", descriptor,
          pattern_bytes);
  }
}

// Gives 16 bytes of a block's shared memory to the operation that is being issued.
auto shared_reader(Warp& warp, Block& block, u64 descriptor) {
  check_shared_descriptor(descriptor);
  return [&warp, &block, epoch = warp.tensor.mmas.issue()](u32 address) {
    return warp.access_shared({block, address}, MatrixDescriptor::chunk_bytes, epoch, false, true,
                              &warp.tensor.issuer_clock());
  };
}

// tcgen05.cp [address], descriptor: 32 rows of 16 bytes, to each quarter of the lanes.
Action copy(Decoder& decoder) {
  decoder.require({"32x128b", "warpx4"});
  return [group = CtaGroup(decoder), address = decoder.address(0, Space::generic),
          from = decoder.source(1, "b64")](Warp& warp, Mask lanes) {
    const int lane = issuing_lane(warp, lanes);
    const Cell first = TensorMemory::locate(warp.effective(address, lane));
    const u64 descriptor = warp.get(from, lane);
    for (int member = 0; member < group.size(); ++member) {
      Block& block = group.member(warp, member);
      record(warp, block, first, {block_rows, 4}, {TensorAccess::copy, warp.tensor.mmas.issue(), warp.pc()});
      const auto fetch = shared_reader(warp, block, descriptor);
      for (int row = 0; row < block_rows; ++row) {
        std::memcpy(&block.tensor_memory.at(row, first.column),
                    fetch(MatrixDescriptor(descriptor).k_major(row % quarter_lanes, 0)),
                    MatrixDescriptor::chunk_bytes);
      }
    }
  };
}

// tcgen05.mma [d], a, b, instruction descriptor, [scales of a], [scales of b], accumulate
class TensorMma {
 public:
  explicit TensorMma(Decoder& decoder)
      : group_(decoder),
        kind_(take_kind(decoder)),
        a_in_tensor_memory_(decoder.operand(1).kind == Operand::address),
        d_(decoder.address(0, Space::generic)),
        a_(a_in_tensor_memory_ ? decoder.address(1, Space::generic)
                               : Address{Space::generic, decoder.source(1, "b64"), 0}),
        b_(decoder.source(2, "b64")),
        descriptor_(decoder.source(3)),
        accumulates_(decoder.source(is_scaled() ? 6 : 4)) {
    if (decoder.operand_count() != (is_scaled() ? 7 : 5)) decoder.unknown();
    if (!is_scaled()) return;
    decoder.require({"block_scale", kind_ == MmaKind::mxf4nvf4 ? "block16" : "block32"});
    a_scales_ = decoder.address(4, Space::generic);
    b_scales_ = decoder.address(5, Space::generic);
  }

  void operator()(Warp& warp, Mask lanes) const {
    const int lane = issuing_lane(warp, lanes);
    const auto bits = static_cast<u32>(warp.get(descriptor_, lane));
    const InstructionDescriptor shape(kind_, bits);
    check(shape, bits);
    const auto b = std::make_unique_for_overwrite<Matrix>(), a = std::make_unique_for_overwrite<Matrix>();
    const Elements b_elements(type_named(shape.b.type));
    const int size_k = 8 * b_elements.per_word(), share = shape.n / group_.size();
    for (int member = 0; member < group_.size(); ++member) {
      const u64 descriptor = warp.get(b_, lane);
      read_shared_operand(descriptor, 0, share, b_elements, shape.b.is_mn_major,
                          shared_reader(warp, group_.member(warp, member), descriptor),
                          [&](int n, int k, float x) { (*b)[k][member * share + n] = x; });
    }
    for (int member = 0; member < group_.size(); ++member) {
      Block& block = group_.member(warp, member);
      read_a(warp, lane, block, shape, *a);
      // Each block scales all of B by its own copy of the scales.
      const auto scaled_b = is_scaled() ? std::make_unique<Matrix>(*b) : nullptr;
      if (is_scaled()) {
        scale(warp, block, warp.effective(a_scales_, lane), shape, shape.a, block_rows, size_k, *a);
        scale(warp, block, warp.effective(b_scales_, lane), shape, shape.b, shape.n, size_k, *scaled_b);
      }
      accumulate(warp, lane, block, shape, size_k, *a, is_scaled() ? *scaled_b : *b);
    }
  }

 private:
  using Matrix = std::array<std::array<float, most_n>, most_k>;  // by k, and then by row or column

  static MmaKind take_kind(Decoder& decoder) {
    const int kind =
        decoder.take_one_of({"kind::f16", "kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
    if (kind < 0) decoder.unknown();
    return static_cast<MmaKind>(kind);
  }

  bool is_scaled() const { return kind_ >= MmaKind::mxf8f6f4; }

  // The assembler checks no descriptor, and the hardware need not.
  void check(const InstructionDescriptor& shape, u32 bits) const {
    const bool has_wide_step = a_in_tensor_memory_ || (shape.b.is_mn_major && kind_ != MmaKind::f16);
    const int step = group_.size() * (has_wide_step ? 16 : 8);
    const bool has_mn_major = shape.a.is_mn_major || shape.b.is_mn_major;
    // The ISA promises mixed operand types only at 8 bits and below.
    const bool mixes_16_bit_types = kind_ == MmaKind::f16 && shape.a.type != shape.b.type;
    if (!shape.is_known || shape.m != block_rows * group_.size() || shape.n == 0 || shape.n > most_n ||
        shape.n % step != 0 || (has_mn_major && kind_ >= MmaKind::mxf4) ||
        (shape.a.is_mn_major && a_in_tensor_memory_) || mixes_16_bit_types ||
        (is_scaled() && kind_ != MmaKind::mxf4nvf4 && !shape.has_ue8m0_scales)) {
      fault("the instruction descriptor {:#010x} is invalid, or one that the simulator does not know", bits);
    }
  }

  void read_a(Warp& warp, int lane, Block& block, const InstructionDescriptor& shape, Matrix& a) const {
    const Elements elements(type_named(shape.a.type));
    const u64 place = warp.effective(a_, lane);
    if (!a_in_tensor_memory_) {
      return read_shared_operand(place, 0, block_rows, elements, shape.a.is_mn_major,
                                 shared_reader(warp, block, place),
                                 [&](int row, int k, float x) { a[k][row] = x; });
    }
    const Cell first = TensorMemory::locate(place);
    record(warp, block, first, {block_rows, 8}, {TensorAccess::operand, warp.tensor.mmas.issue(), warp.pc()});
    for (int row = 0; row < block_rows; ++row) {
      for (int k = 0, count = elements.per_word(); k < 8 * count; ++k)
        a[k][row] = elements.at(block.tensor_memory.at(row, first.column + k / count), k % count);
    }
  }

  void scale(Warp& warp, Block& block, u32 address, const InstructionDescriptor& shape,
             const InstructionDescriptor::Operand& operand, int rows, int size_k, Matrix& matrix) const {
    const int block_k = kind_ == MmaKind::mxf4nvf4 ? 16 : 32, blocks = size_k / block_k;
    if (operand.scale_id % blocks != 0) fault("{} scales cannot start at byte {}", blocks, operand.scale_id);
    const Cell first = TensorMemory::locate(address);
    record(warp, block, first, {block_rows, scale_cell(rows - 1).column + 1},
           {TensorAccess::operand, warp.tensor.mmas.issue(), warp.pc()});
    for (int row = 0; row < rows; ++row) {
      const auto [lane, column] = scale_cell(row);
      const u32 word = block.tensor_memory.at(lane, first.column + column);
      // The ISA wants a copy in each quarter of the lanes, and does not say which one is read.
      for (int other = lane + quarter_lanes; other < block_rows; other += quarter_lanes) {
        const u32 difference = word ^ block.tensor_memory.at(other, first.column + column);
        if (low_bits(difference >> 8 * operand.scale_id, 8 * blocks) != 0)
          fault("lanes {} and {} of tensor memory differ in the scales of column {}", lane, other,
                first.column + column);
      }
      for (int i = 0; i < blocks; ++i) {
        const float factor = block_scale(word, operand.scale_id + i, shape.has_ue8m0_scales);
        for (int k = i * block_k; k < (i + 1) * block_k; ++k) matrix[k][row] *= factor;
      }
    }
  }

  void accumulate(Warp& warp, int lane, Block& block, const InstructionDescriptor& shape, int size_k,
                  const Matrix& a, const Matrix& b) const {
    const u64 address = warp.effective(d_, lane);
    const Cell first = TensorMemory::locate(address);
    const u64 chain = address << 32 | static_cast<u64>(kind_) << 16 | shape.n;
    record(warp, block, first, {block_rows, shape.n},
           {TensorAccess::accumulator, warp.tensor.mmas.issue(), warp.pc(), chain});
    const bool adds = (warp.ballot(accumulates_) >> lane & 1) != 0;
    const float sign = shape.a.is_negated == shape.b.is_negated ? 1 : -1;
    for (int row = 0; row < block_rows; ++row) {
      std::array<float, most_n> sums{};
      for (int k = 0; k < size_k; ++k) {
        for (int n = 0; n < shape.n; ++n) sums[n] += a[k][row] * b[k][n];
      }
      auto* d = reinterpret_cast<float*>(&block.tensor_memory.at(row, first.column));
      for (int n = 0; n < shape.n; ++n) d[n] = (adds ? d[n] : 0) + sign * sums[n];
    }
  }

  CtaGroup group_;
  MmaKind kind_;
  bool a_in_tensor_memory_;
  Address d_, a_;
  Register b_, descriptor_, accumulates_;
  Address a_scales_{}, b_scales_{};
};

// tcgen05.commit [barrier], blocks
Action commit(Decoder& decoder) {
  decoder.require({"mbarrier::arrive::one", "b64"});
  const std::optional<Register> receivers =
      decoder.take("multicast::cluster") ? std::optional(decoder.source(1)) : std::nullopt;
  return
      [=, group = CtaGroup(decoder), address = decoder.address(0, decoder.space())](Warp& warp, Mask lanes) {
        const int lane = issuing_lane(warp, lanes);
        // Neither block of a pair may have exited, even one that gets no signal.
        for (int member = 0; member < group.size(); ++member) group.member(warp, member);
        const SharedPlace place = warp.locate_shared(address, lane, sizeof(u64));
        Clock done = warp.tensor.issuer_clock();
        done.advance(warp.tensor.mmas.flush());
        const Mask ranks = receivers ? static_cast<u16>(warp.get(*receivers, lane)) : 1U << place.block.rank;
        for (const std::size_t rank : LanesOf(ranks)) {
          if (rank >= warp.block.cluster.blocks.size()) fault("the cluster has no block {} to signal", rank);
          Block& receiver = warp.block.cluster.blocks[rank];
          Mbarrier& barrier = warp.mbarrier({receiver, place.offset});
          barrier.start_copy();
          warp.grid.complete_sometime(warp, receiver, [&barrier, done] {
            barrier.gathered.join(done);
            barrier.arrive(1);
          });
        }
      };
}

// A fence orders only its own thread's accesses, and a load or a store is of all 32 threads.
void fence_before_sync(Warp& warp, Mask lanes) {
  if (lanes == all_lanes) warp.clock.join(warp.tensor.clock);
}

void fence_after_sync(Warp& warp, Mask lanes) {
  (lanes == all_lanes ? warp.tensor.clock : warp.tensor.partial_clock).join(warp.clock);
  warp.tensor.partial_lanes = lanes == all_lanes ? 0 : lanes;
  warp.tick();
}

Action tensor_operation(Decoder& decoder) {
  if (decoder.take("mma")) return TensorMma(decoder);
  if (decoder.take("cp")) return copy(decoder);
  if (decoder.take("commit")) return commit(decoder);
  if (decoder.take("ld")) return transfer(decoder, false);
  if (decoder.take("st")) return transfer(decoder, true);
  if (decoder.take("wait::ld")) return wait_for_transfers(decoder, false);
  if (decoder.take("wait::st")) return wait_for_transfers(decoder, true);
  if (decoder.take("alloc")) return allocate(decoder);
  if (decoder.take("dealloc")) return deallocate(decoder);
  if (decoder.take("relinquish_alloc_permit")) return relinquish(decoder);
  if (decoder.take("fence::before_thread_sync")) return fence_before_sync;
  decoder.require({"fence::after_thread_sync"});
  return fence_after_sync;
}

}  // namespace

bool decode_tcgen05(Decoder& decoder) {
  static constexpr Decoder::Maker makers[] = {{"tcgen05", tensor_operation}};
  return decoder.emit_from(makers);
}

}  // namespace kiln::sim
