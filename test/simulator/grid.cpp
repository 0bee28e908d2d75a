// Starts clusters, gives their warps turns, and reports faults and deadlocks.
#include "test/simulator/grid.h"

#include <algorithm>

namespace kiln::sim {
namespace {

// More start only when these spin on global memory.
constexpr std::size_t usual_clusters = 2;
// A spin may give up by itself, so each gets this many more tries before it counts as a deadlock.
constexpr int most_idle_rounds = 200;
constexpr std::size_t most_reported_warps = 48;

}  // namespace

Shape Launch::clusters() const {
  Shape shape;
  for (int axis = 0; axis < 3; ++axis) shape.extents[axis] = grid.extents[axis] / cluster.extents[axis];
  return shape;
}

int Launch::registers_at_start() const {
  constexpr u32 register_file = 64 << 10;
  const u32 threads = (entry->max_threads + 127) / 128 * 128 * entry->min_blocks;
  return static_cast<int>(std::min(register_file / threads / 8 * 8, 256U));
}

Block::Block(Cluster& owner, u32 rank_in_cluster)
    : grid(owner.grid),
      cluster(owner),
      rank(rank_in_cluster),
      shared(grid.program.module.dynamic_shared_start + grid.launch.shared_bytes, poison_byte),
      history(shared.size()) {
  for (auto threads = static_cast<int>(grid.launch.block.count()); threads > 0; threads -= warp_size)
    warps.emplace_back(*this, live_warps++, low_bits(all_lanes, threads));
  cluster.live_warps += live_warps;
}

u32 Block::coordinate(int axis) const {
  const Launch& launch = grid.launch;
  return launch.clusters().coordinate(cluster.index, axis) * launch.cluster.extents[axis] +
         launch.cluster.coordinate(rank, axis);
}

std::string Block::name() const {
  return fmt::format("block ({}, {}, {})", coordinate(0), coordinate(1), coordinate(2));
}

u8* Block::shared_bytes(u32 offset, u32 bytes) {
  if (live_warps == 0) fault("it reaches the shared memory of {}, which has exited", name());
  if (!Range{first_shared_byte, shared.size()}.contains(offset, bytes)) {
    fault("{} bytes at {:#x} are outside shared memory, which spans {:#x} to {:#x}", bytes, offset,
          first_shared_byte, shared.size());
  }
  return shared.data() + offset;
}

void Block::on_warp_exit() {
  ++grid.progress;
  --live_warps;
  for (WarpBarrier& each : barriers) each.complete_if_full(live_warps);
  cluster.barrier.complete_if_full(--cluster.live_warps);
  if (live_warps != 0) return;
  if (tensor_memory.is_in_use()) fault("the block exits without freeing its tensor memory");
  for (const auto& [offset, mbarrier] : mbarriers) {
    if (mbarrier.has_unawaited_copy())
      fault("the block exits while a copy or a commit to it may be in flight, on {}", mbarrier.describe());
  }
  grid.drop_completions(*this);
}

Cluster::Cluster(Grid& owner, u64 index_in_grid) : grid(owner), index(index_in_grid) {
  for (u32 rank = 0; rank < grid.launch.cluster.count(); ++rank) blocks.emplace_back(*this, rank);
  barrier.gathered.advance(start_of_cluster);
}

u32 Cluster::add_actor(std::string_view kind, const Warp* warp) {
  actors.emplace_back(kind, warp);
  return actors.size() - 1;
}

std::string Cluster::describe_actor(u32 actor) const {
  const auto& [kind, warp] = actors[actor];
  return warp != nullptr ? fmt::format("a {} of {}", kind, warp->name()) : std::string(kind);
}

Grid::Grid(const Launch& what, u64 seed, Footprint previous)
    : launch(what),
      program(*what.program),
      parameters(what.parameters),
      random_(seed),
      previous_(std::move(previous)) {}

Footprint Grid::run() {
  u64 idle_since = 0;
  for (int idle_rounds = 0;;) {
    while (clusters_.size() < usual_clusters && admit_cluster()) {
    }
    if (warps_.empty()) break;
    const auto spins = [](const Warp* warp) { return warp->spins_on_global_memory(); };
    if (Warp* warp = choose_warp()) {
      give_turn(*warp);
    } else if (!completions_.empty()) {
      complete_one();
    } else if (std::none_of(warps_.begin(), warps_.end(), spins) || !admit_cluster()) {
      idle_rounds = progress == idle_since ? idle_rounds + 1 : 0;
      if (idle_rounds == most_idle_rounds) report_deadlock();
      idle_since = ++progress;
    }
  }
  Footprint footprint;
  for (const Region& region : regions_) footprint.push_back(region.written);
  return footprint;
}

// Clusters start in any order within a window of as many as the GPU holds, which begins at the first that has
// not ended. So a block may wait for one before it, as on a GPU.
bool Grid::admit_cluster() {
  u64 first = next_cluster_;
  for (const u64 index : startable_) first = std::min(first, index);
  for (const Cluster& cluster : clusters_) first = std::min(first, cluster.index);
  const u64 capacity = std::max<u64>(launch.resident_blocks / launch.cluster.count(), 1);
  u64 end = first + capacity;
  if (startable_.empty() && clusters_.size() < capacity) end = std::max(end, next_cluster_ + 1);
  while (next_cluster_ < std::min(end, launch.clusters().count())) startable_.push_back(next_cluster_++);
  if (startable_.empty()) return false;

  std::swap(startable_[draw(startable_.size())], startable_.back());
  for (Block& block : clusters_.emplace_back(*this, startable_.back()).blocks) {
    for (Warp& warp : block.warps) warps_.push_back(&warp);
  }
  startable_.pop_back();
  eagerness_ = std::array{0, 0, 2, 4}[draw(4)];
  return true;
}

Warp* Grid::choose_warp() {
  const std::size_t start = draw(warps_.size());
  for (std::size_t i = 0; i < warps_.size(); ++i) {
    Warp* warp = warps_[(start + i) % warps_.size()];
    if (!warp->is_stalled()) return warp;
  }
  return nullptr;
}

void Grid::give_turn(Warp& warp) {
  try {
    warp.run(16 << draw(10));
  } catch (const Error& error) {
    blame(warp, warp.pc(), error);
  }
  if (!warp.has_exited()) return;
  std::erase(warps_, &warp);
  clusters_.remove_if([](const Cluster& cluster) { return cluster.live_warps == 0; });
}

void Grid::announce(Warp& cause) {
  ++progress;
  if (draw(2) == 0) cause.yield();
}

void Grid::complete_sometime(const Warp& issuer, const Block& target, std::function<void()> signal) {
  ++progress;
  if (draw(4) < eagerness_) return signal();
  completions_.push_back({&issuer, issuer.pc(), &target, std::move(signal)});
}

void Grid::drop_completions(const Block& target) {
  std::erase_if(completions_, [&](const Completion& completion) { return completion.target == &target; });
}

void Grid::complete_one() {
  std::swap(completions_[draw(completions_.size())], completions_.back());
  const Completion completion = std::move(completions_.back());
  completions_.pop_back();
  ++progress;
  try {
    completion.signal();
  } catch (const Error& error) {
    blame(*completion.issuer, completion.pc, error);
  }
}

void Grid::check_global(u64 address, u64 bytes, bool writes, bool follows_previous_grid) {
  const auto holds = [&](const Region& region) { return region.allocation.contains(address, bytes); };
  if (regions_.empty() || !holds(regions_.front())) {
    auto region = std::find_if(regions_.begin(), regions_.end(), holds);
    if (region == regions_.end())
      region = regions_.insert(region, {allocation_around(address, bytes), {~u64{0}, 0}});
    std::swap(*region, regions_.front());
  }
  if (writes) {
    Range& written = regions_.front().written;
    written = {std::min(written.begin, address), std::max(written.end, address + bytes)};
  }
  if (follows_previous_grid) return;
  if (writes) fault("it writes global memory before griddepcontrol.wait");
  for (const Range& written : previous_) {
    if (written.overlaps(address, bytes))
      fault("it reads what the previous kernel writes before griddepcontrol.wait");
  }
}

std::unique_ptr<u32[]> Grid::take_registers() {
  if (spare_registers_.empty()) {
    const std::size_t words = std::size_t{program.slots} * warp_size;
    spare_registers_.push_back(std::make_unique_for_overwrite<u32[]>(words));
    std::memset(spare_registers_.back().get(), poison_byte, words * sizeof(u32));
  }
  auto registers = std::move(spare_registers_.back());
  spare_registers_.pop_back();
  return registers;
}

void Grid::blame(const Warp& warp, int pc, const std::exception& error) const {
  fault("{}: {}\n  in {}, at {}", launch.entry->name, error.what(), warp.name(),
        program.describe(program.instructions[pc]));
}

void Grid::report_deadlock() const {
  std::string report;
  for (std::size_t i = 0; i < std::min(warps_.size(), most_reported_warps); ++i)
    report += fmt::format("\n  {} {}", warps_[i]->name(), warps_[i]->describe_stall());
  if (warps_.size() > most_reported_warps)
    report += fmt::format("\n  and {} more warps", warps_.size() - most_reported_warps);
  fault("{}: deadlock{}", launch.entry->name, report);
}

}  // namespace kiln::sim
