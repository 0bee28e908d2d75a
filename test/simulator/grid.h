// One launch: its clusters and blocks, and the scheduler that runs their warps in an order drawn from a seed.
#pragma once

#include <list>
#include <random>

#include "test/simulator/tensor_memory.h"
#include "test/simulator/warp.h"

namespace kiln::sim {

struct Shape {
  u64 count() const { return u64{extents[0]} * extents[1] * extents[2]; }
  u32 coordinate(u64 index, int axis) const {
    for (int inner = 0; inner < axis; ++inner) index /= extents[inner];
    return index % extents[axis];
  }

  std::array<u32, 3> extents{1, 1, 1};
};

struct Launch {
  Shape clusters() const;
  // What ptxas gives each thread of a kernel that uses setmaxnreg.
  int registers_at_start() const;

  std::shared_ptr<const Program> program;
  const Function* entry;
  Shape grid, block, cluster;
  u32 shared_bytes;   // dynamic
  bool is_dependent;  // by programmatic dependent launch (PDL)
  std::vector<u8> parameters;
  u64 resident_blocks;  // as many as the GPU holds at once
};

// A shared::cluster address is the block's rank times this, plus the offset.
inline constexpr u32 shared_window_bytes = 1 << 24;
// griddepcontrol.wait makes this time known.
inline constexpr Epoch end_of_previous_grid{0, 1};
// By this time all of the cluster's blocks have started. barrier.cluster.wait makes it known.
inline constexpr Epoch start_of_cluster{1, 1};

struct Cluster;

struct Block {
  Block(Cluster& owner, u32 rank_in_cluster);
  Block(const Block&) = delete;

  u32 coordinate(int axis) const;
  std::string name() const;
  u32 window() const { return rank * shared_window_bytes; }
  u8* shared_bytes(u32 offset, u32 bytes);
  void on_warp_exit();

  Grid& grid;
  Cluster& cluster;
  const u32 rank;
  std::vector<u8> shared;
  AccessHistory history;
  Clock strong_accesses;
  TensorMemory tensor_memory;
  std::array<WarpBarrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;  // by offset
  int free_registers = 0;             // for each thread of a warp
  std::deque<Warp> warps;
  u32 live_warps = 0;
};

struct Cluster {
  Cluster(Grid& owner, u64 index_in_grid);
  Cluster(const Cluster&) = delete;

  // `warp` is null for an mbarrier.
  u32 add_actor(std::string_view kind, const Warp* warp);
  std::string describe_actor(u32 actor) const;

  Grid& grid;
  const u64 index;
  std::vector<std::pair<std::string_view, const Warp*>> actors{{"the previous grid", nullptr},
                                                               {"the cluster", nullptr}};
  WarpBarrier barrier;
  u32 live_warps = 0;
  std::deque<Block> blocks;
};

// In each allocation, the range from the first byte that a grid wrote to the last.
using Footprint = std::vector<Range>;

class Grid {
 public:
  // `previous` is what the grid before it in the stream may still be writing.
  Grid(const Launch& what, u64 seed, Footprint previous);

  // Throws at the first fault, with the warp and the instruction.
  Footprint run();

  void check_global(u64 address, u64 bytes, bool writes, bool follows_previous_grid);
  // An asynchronous operation signals an mbarrier of `target`: now, or when no warp can do without it.
  void complete_sometime(const Warp& issuer, const Block& target, std::function<void()> signal);
  void drop_completions(const Block& target);
  // Something has happened that a warp may be waiting for. Half the time, that ends the turn of its cause.
  void announce(Warp& cause);

  std::unique_ptr<u32[]> take_registers();
  void return_registers(std::unique_ptr<u32[]> registers) {
    spare_registers_.push_back(std::move(registers));
  }

  const Launch& launch;
  const Program& program;
  std::vector<u8> parameters;
  u64 progress = 0;  // counts stores, arrivals and exits

 private:
  struct Completion {
    const Warp* issuer;
    int pc;
    const Block* target;
    std::function<void()> signal;
  };
  struct Region {
    Range allocation, written;
  };

  u64 draw(u64 count) { return random_() % count; }
  bool admit_cluster();
  Warp* choose_warp();
  void give_turn(Warp& warp);
  void complete_one();
  [[noreturn]] void blame(const Warp& warp, int pc, const std::exception& error) const;
  [[noreturn]] void report_deadlock() const;

  std::mt19937_64 random_;
  const Footprint previous_;
  std::vector<Region> regions_;  // the latest used comes first
  std::vector<std::unique_ptr<u32[]>> spare_registers_;

  std::vector<u64> startable_;  // clusters
  u64 next_cluster_ = 0;
  u64 eagerness_ = 0;  // in how many of four cases an operation completes at once
  std::vector<Completion> completions_;
  std::list<Cluster> clusters_;
  std::vector<Warp*> warps_;  // that have not exited
};

}  // namespace kiln::sim
