// A warp: its registers, the paths that its lanes have taken, and its view of memory.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "test/simulator/barriers.h"
#include "test/simulator/decoder.h"

namespace kiln::sim {

class Grid;
struct Block;

// for (const int lane : LanesOf(mask))
struct LanesOf {
  explicit LanesOf(Mask mask) : rest(mask) {}
  LanesOf begin() const { return *this; }
  static LanesOf end() { return LanesOf(0); }
  int operator*() const { return std::countr_zero(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const LanesOf&) const = default;

  Mask rest;
};

inline int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class T>
using Lanes = std::array<T, warp_size>;

// Where the other spaces lie among generic addresses. No host address is as high.
constexpr u64 window_of(Space space) {
  if (space == Space::global) return 0;
  return static_cast<u64>(space == Space::shared_cluster ? Space::shared : space) << 60;
}

struct SharedPlace {
  Block& block;
  u32 offset;
};

// A warp's operations of one kind, which complete in the groups that its threads commit.
class AsyncQueue {
 public:
  explicit AsyncQueue(u32 actor) : open_{actor, 1} {}

  // The time at which an operation that is issued now will have completed.
  Epoch issue() {
    last_used_ = open_.time;
    return open_;
  }
  void commit(Mask lanes) { groups_.emplace_back(open_.time++, lanes); }
  // The time by which all that has been issued will have completed. It makes no group.
  Epoch flush() { return {open_.actor, open_.time++}; }
  // The time at which each of these lanes has at most `pending` groups left.
  Epoch wait(Mask lanes, i64 pending);
  // So many groups have been committed, unless flush() is in use.
  u32 committed() const { return open_.time - 1; }
  Epoch last_issue() const { return {open_.actor, last_used_}; }

 private:
  Epoch open_;
  u32 last_used_ = 0;
  std::vector<std::pair<u32, Mask>> groups_;
};

// A warp's tcgen05 operations.
struct TensorWork {
  const Clock& clock_of(Mask lanes) const { return (lanes & ~partial_lanes) == 0 ? partial_clock : clock; }
  const Clock& issuer_clock() const { return clock_of(1U << *issuer); }

  AsyncQueue mmas, loads, stores;  // the first has tcgen05.mma and tcgen05.cp
  Clock clock = {};                // what is ordered before the next of them, in every lane
  Clock partial_clock = {};        // the same for `partial_lanes`, which have fenced without the rest
  Mask partial_lanes = 0;
  std::optional<int> issuer = {};  // the lane that has issued MMAs
  bool awaits_peer = false;
};

class Warp {
 public:
  // Says what a stalled warp waits for.
  using Reason = std::function<std::string()>;

  Warp(Block& owner, int index_in_block, Mask lanes);
  Warp(const Warp&) = delete;
  ~Warp();

  // Executes at most `budget` instructions, and fewer if it yields, stalls or exits.
  void run(int budget);
  bool has_exited() const { return live_ == 0; }
  // Whether it can do nothing until something else happens in the grid.
  bool is_stalled() const;
  bool spins_on_global_memory() const { return spins_on_global_; }
  std::string name() const;
  std::string describe_stall() const;

  // Registers.
  template <class T>
  Lanes<T> read(Register from) const;
  template <class T>
  void write(Register to, Mask lanes, const Lanes<T>& values);
  u64 get(Register from, int lane) const {
    return from.is_wide ? storage<u64>(from)[lane] : storage<u32>(from)[lane];
  }
  void set(Register to, int lane, u64 value) {
    if (to.is_wide) {
      storage<u64>(to)[lane] = value;
    } else {
      storage<u32>(to)[lane] = static_cast<u32>(value);
    }
  }
  // The value of an operand that must be the same in all these lanes.
  u64 get_uniform(Register from, Mask lanes) const;
  Mask ballot(Register predicate) const;

  // Control. These act on the instruction that is executing.
  int pc() const { return pc_; }
  const Instruction& instruction() const;
  u64 executed() const { return executed_; }
  void jump(Mask lanes, int target);
  void exit(Mask lanes);
  // Whether all of `members` that have not exited are here. If not, it stalls until they are.
  bool converge(Mask members = all_lanes);
  bool converge(Register members, Mask lanes);
  // The instruction will execute again.
  void stall(Reason reason);
  // The instruction has read something that another thread may change. Reading it again, while nothing
  // happens, is a spin.
  void poll(u64 address, Reason reason, bool is_global = false);
  void yield() { budget_ = 0; }

  // Memory. All of these fault on an access that is misaligned, out of bounds or in a race.
  u64 effective(const Address& address, int lane) const { return get(address.base, lane) + address.offset; }
  // A strong access (volatile, relaxed or atomic) may race, and synchronises.
  u8* access(const Address& operand, int lane, u32 bytes, bool writes, bool is_strong = false);
  u8* access_global(u64 address, u64 bytes, bool writes);
  // `known` is what is ordered before the access, if that is not the warp's clock.
  u8* access_shared(SharedPlace place, u32 bytes, Epoch epoch, bool writes, bool by_async_proxy = false,
                    const Clock* known = nullptr);
  u8* local_memory(int lane) { return local_memory_.data() + local_memory_.size() / warp_size * lane; }
  Mbarrier& mbarrier(SharedPlace place);
  SharedPlace locate_shared(Space space, u64 address, u32 align) const;
  SharedPlace locate_shared(const Address& address, int lane, u32 align) const {
    return locate_shared(address.space, effective(address, lane), align);
  }

  // Ordering.
  Epoch now() const { return {actor_, clock.time_of(actor_)}; }
  void tick() { clock.advance({actor_, now().time + 1}); }
  void release_to(Clock& other) {
    other.join(clock);
    tick();
  }
  // The register will be written by the wgmma that is being issued.
  void expect_accumulator(Register accumulator, Epoch epoch) {
    accumulator_times_[accumulator.slot] = epoch.time;
  }

  Grid& grid;
  Block& block;
  const int index;

  Clock clock;
  Clock clock_at_fence;  // what a relaxed arrival publishes
  AsyncQueue copies, bulk_copies, wgmmas;
  TensorWork tensor;
  bool has_fenced_wgmma = false;
  std::optional<BarrierWait> barrier_wait;
  u32 cluster_arrivals = 0;
  int register_count;  // for each thread, as setmaxnreg leaves it

 private:
  struct Path {
    int next;
    Mask lanes;
    int stalled_at = -1;
    Reason reason = {};
  };

  template <class T>
  T* storage(Register place) const {
    return reinterpret_cast<T*>(registers_.get() + place.slot * warp_size);
  }
  void step(const Instruction& instruction);
  void check_accumulators(const Instruction& instruction);
  bool choose_path();
  void wake_paths();
  void park(Reason reason);

  const u32 actor_;
  std::unique_ptr<u32[]> registers_;
  std::vector<u8> local_memory_;
  std::vector<u32> accumulator_times_;  // by slot

  Mask live_;
  Path path_;                 // that is executing
  std::vector<Path> others_;  // if it has diverged
  int pc_ = 0;
  int budget_ = 0;
  u64 executed_ = 0;

  // These three are values of the grid's progress.
  std::optional<u64> stalled_since_;
  u64 progress_at_wake_ = 0;
  u64 polls_since_ = 0;
  std::vector<std::pair<int, u64>> polls_;
  bool spins_on_global_ = false;
};

// What a lane of a register holds a T in.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
Lanes<T> Warp::read(Register from) const {
  Lanes<T> values;
  if constexpr (sizeof(T) >= 4) {
    std::memcpy(values.data(), storage<u32>(from), sizeof values);
  } else {
    for (int lane = 0; lane < warp_size; ++lane) values[lane] = static_cast<T>(storage<u32>(from)[lane]);
  }
  return values;
}

template <class T>
void Warp::write(Register to, Mask lanes, const Lanes<T>& values) {
  if constexpr (sizeof(T) < 4) {
    Lanes<u32> widened;
    for (int lane = 0; lane < warp_size; ++lane) widened[lane] = static_cast<u32>(values[lane]);
    write(to, lanes, widened);
  } else if (lanes == all_lanes) {
    std::memcpy(storage<u32>(to), values.data(), sizeof values);
  } else {
    for (const int lane : LanesOf(lanes))
      storage<Stored<T>>(to)[lane] = std::bit_cast<Stored<T>>(values[lane]);
  }
}

}  // namespace kiln::sim
