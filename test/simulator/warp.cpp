// Executes a warp's instructions, and checks its accesses to memory.
#include "test/simulator/warp.h"

#include <algorithm>

#include "test/simulator/grid.h"

namespace kiln::sim {
namespace {

// A kernel that needs more is too large to simulate, or never ends.
constexpr u64 most_instructions = 50'000'000;
constexpr std::size_t remembered_polls = 8;

}  // namespace

Epoch AsyncQueue::wait(Mask lanes, i64 pending) {
  u32 time = 0;
  for (const int lane : LanesOf(lanes)) {
    i64 later = 0;
    for (auto group = groups_.rbegin(); group != groups_.rend() && group->first > time; ++group) {
      if ((group->second >> lane & 1) != 0 && later++ == pending) time = group->first;
    }
  }
  std::erase_if(groups_, [&](const auto& group) { return group.first <= time; });
  return {open_.actor, time};
}

Warp::Warp(Block& owner, int index_in_block, Mask lanes)
    : grid(owner.grid),
      block(owner),
      index(index_in_block),
      copies(block.cluster.add_actor("cp.async", this)),
      bulk_copies(block.cluster.add_actor("bulk copy", this)),
      wgmmas(block.cluster.add_actor("wgmma", this)),
      tensor{AsyncQueue(block.cluster.add_actor("tcgen05.mma or tcgen05.cp", this)),
             AsyncQueue(block.cluster.add_actor("tcgen05.ld", this)),
             AsyncQueue(block.cluster.add_actor("tcgen05.st", this))},
      register_count(grid.launch.registers_at_start()),
      actor_(block.cluster.add_actor("thread", this)),
      registers_(grid.take_registers()),
      local_memory_((grid.program.module.local_bytes + 15) / 16 * 16 * warp_size, poison_byte),
      accumulator_times_(grid.program.slots),
      live_(lanes),
      path_{grid.program.start_of(*grid.launch.entry), lanes} {
  tick();
  if (!grid.launch.is_dependent) clock.advance(end_of_previous_grid);
  for (const Constant& constant : grid.program.constants) {
    for (int lane = 0; lane < warp_size; ++lane)
      set(constant.place, lane, constant.value + (constant.special ? constant.special(*this, lane) : 0));
  }
}

Warp::~Warp() { grid.return_registers(std::move(registers_)); }

std::string Warp::name() const { return fmt::format("warp {} of {}", index, block.name()); }

const Instruction& Warp::instruction() const { return grid.program.instructions[pc_]; }

u64 Warp::get_uniform(Register from, Mask lanes) const {
  const u64 value = get(from, first_lane(lanes));
  for (const int lane : LanesOf(lanes)) {
    if (get(from, lane) != value)
      fault("lanes {} and {} differ in a uniform operand", first_lane(lanes), lane);
  }
  return value;
}

Mask Warp::ballot(Register predicate) const {
  static constexpr Lanes<u32> bits = [] {
    Lanes<u32> each{};
    for (int lane = 0; lane < warp_size; ++lane) each[lane] = 1U << lane;
    return each;
  }();
  const u32* values = storage<u32>(predicate);
  Mask mask = 0;
  for (int lane = 0; lane < warp_size; ++lane) mask |= -(values[lane] & 1) & bits[lane];
  return predicate.negated ? ~mask : mask;
}

void Warp::run(int budget) {
  if (executed_ > most_instructions) fault("it has not ended after {} instructions", most_instructions);
  // Stalled paths try again when no other is left, so that one that spins cannot starve the rest.
  if (std::exchange(stalled_since_, std::nullopt)) wake_paths();

  const Instruction* code = grid.program.instructions.data();
  for (budget_ = budget; live_ != 0; --budget_) {
    if ((!others_.empty() || path_.stalled_at >= 0) && !choose_path()) {
      stalled_since_ = progress_at_wake_;
      return;
    }
    if (budget_ <= 0) return;
    pc_ = path_.next++;
    step(code[pc_]);
  }
}

void Warp::wake_paths() {
  progress_at_wake_ = grid.progress;
  spins_on_global_ = false;
  path_.stalled_at = -1;
  for (Path& other : others_) other.stalled_at = -1;
}

void Warp::step(const Instruction& instruction) {
  ++executed_;
  const Mask lanes = instruction.guard ? path_.lanes & ballot(*instruction.guard) : path_.lanes;
  if (lanes == 0) return;
  if (!clock.has_seen(wgmmas.last_issue())) check_accumulators(instruction);
  instruction.action(*this, lanes);
}

// A mov may copy an accumulator that is in flight, since ptxas gives both the same physical register.
void Warp::check_accumulators(const Instruction& instruction) {
  if (instruction.accumulators == Instruction::Accumulators::chained) return;
  u32 time = 0;
  for (const u32 slot : instruction.reads) time = std::max(time, accumulator_times_[slot]);
  if (instruction.accumulators == Instruction::Accumulators::forbidden &&
      !clock.has_seen({wgmmas.last_issue().actor, time})) {
    fault("it reads an accumulator before wgmma.wait_group has waited for the wgmma that writes it");
  }
  for (const u32 slot : instruction.writes) accumulator_times_[slot] = time;
}

// Merges paths that have met, and makes the right one current. False if all are stalled.
bool Warp::choose_path() {
  const auto priority = [&](const Path& path) {
    return path.lanes == 0 || path.stalled_at >= 0 ? -1
                                                   : grid.program.instructions[path.next].distance_to_exit;
  };
  const auto absorb = [&] {
    std::erase_if(others_, [&](const Path& other) {
      if (other.next == path_.next) path_.lanes |= other.lanes;
      return other.next == path_.next || other.lanes == 0;
    });
  };
  if (path_.lanes != 0) absorb();
  const auto best = std::max_element(others_.begin(), others_.end(),
                                     [&](const Path& a, const Path& b) { return priority(a) < priority(b); });
  if (best != others_.end() && (priority(*best) > priority(path_) || path_.lanes == 0)) {
    std::swap(*best, path_);
    absorb();
  }
  return path_.stalled_at < 0;
}

void Warp::jump(Mask lanes, int target) {
  if (lanes == path_.lanes) {
    path_.next = target;
    return;
  }
  path_.lanes &= ~lanes;
  others_.push_back({target, lanes});
}

void Warp::exit(Mask lanes) {
  live_ &= ~lanes;
  path_.lanes &= ~lanes;
  wake_paths();
  if (live_ != 0) return;
  if (!clock.has_seen(bulk_copies.last_issue()))
    fault("it exits without waiting for a bulk copy, which may still be reading shared memory");
  if (!clock.has_seen(copies.last_issue())) fault("it exits without waiting for a cp.async");
  block.on_warp_exit();
}

bool Warp::converge(Mask members) {
  const Mask missing = members & live_ & ~path_.lanes;
  if (missing != 0) stall([missing] { return fmt::format("the lanes {:#010x} of its warp", missing); });
  return missing == 0;
}

bool Warp::converge(Register members, Mask lanes) {
  Mask all = 0;
  for (const int lane : LanesOf(lanes)) {
    if ((get(members, lane) >> lane & 1) == 0) fault("lane {} is not in its own member mask", lane);
    all |= get(members, lane);
  }
  return converge(all);
}

void Warp::park(Reason reason) {
  path_.stalled_at = pc_;
  path_.reason = std::move(reason);
}

void Warp::stall(Reason reason) {
  path_.next = pc_;
  park(std::move(reason));
}

void Warp::poll(u64 address, Reason reason, bool is_global) {
  if (std::exchange(polls_since_, grid.progress) != grid.progress) polls_.clear();
  const std::pair key(pc_, address);
  if (std::find(polls_.begin(), polls_.end(), key) != polls_.end()) {
    spins_on_global_ = spins_on_global_ || is_global;
    return park(std::move(reason));
  }
  if (polls_.size() == remembered_polls) polls_.erase(polls_.begin());
  polls_.push_back(key);
}

bool Warp::is_stalled() const { return stalled_since_ == grid.progress; }

std::string Warp::describe_stall() const {
  std::vector<Path> paths = others_;
  paths.push_back(path_);
  return join(paths, "; ", [&](const Path& path) {
    return fmt::format("{}waits for {}, at {}",
                       paths.size() > 1 ? fmt::format("in lanes {:#010x} ", path.lanes) : "", path.reason(),
                       grid.program.describe(grid.program.instructions.at(path.stalled_at)));
  });
}

u8* Warp::access(const Address& operand, int lane, u32 bytes, bool writes, bool is_strong) {
  Space space = operand.space;
  u64 address = effective(operand, lane);
  if (space == Space::generic) {
    const u64 window = address >> 60 << 60;
    space = Space::global;
    for (const Space other : {Space::shared_cluster, Space::local, Space::param}) {
      if (window == window_of(other)) space = other;
    }
    address -= window_of(space);
  }
  check_alignment(address, std::min(bytes, 64U));
  if (space == Space::global) return access_global(address, bytes, writes);
  if (space == Space::param) {
    std::vector<u8>& parameters = grid.parameters;
    if (writes || !Range{0, parameters.size()}.contains(address, bytes))
      fault("only the {} bytes of the parameters may be read, and none written", parameters.size());
    return parameters.data() + address;
  }
  if (space == Space::local) {
    const u64 frame = local_memory_.size() / warp_size;
    if (!Range{0, frame}.contains(address, bytes))
      fault("{} bytes at {:#x} are outside the {} bytes of local memory", bytes, address, frame);
    return local_memory(lane) + address;
  }
  const SharedPlace place = locate_shared(space, address, 1);
  if (!is_strong) return access_shared(place, bytes, now(), writes);
  clock.join(place.block.strong_accesses);
  release_to(place.block.strong_accesses);
  return place.block.shared_bytes(place.offset, bytes);
}

u8* Warp::access_global(u64 address, u64 bytes, bool writes) {
  grid.check_global(address, bytes, writes, clock.has_seen(end_of_previous_grid));
  return reinterpret_cast<u8*>(address);
}

SharedPlace Warp::locate_shared(Space space, u64 address, u32 align) const {
  if (space == Space::generic && address >> 60 << 60 != window_of(Space::shared))
    fault("the generic address {:#x} is not in shared memory", address);
  const u32 rank = static_cast<u32>(address) / shared_window_bytes;
  if (space == Space::shared ? rank != block.rank : rank >= block.cluster.blocks.size()) {
    fault("the address {:#x} is outside the shared memory of this {}", static_cast<u32>(address),
          space == Space::shared ? "block" : "cluster");
  }
  check_alignment(address, align);
  return {block.cluster.blocks[rank], static_cast<u32>(address) % shared_window_bytes};
}

// Using an mbarrier counts as a read, so that it must be ordered after the initialisation.
Mbarrier& Warp::mbarrier(SharedPlace place) {
  access_shared(place, sizeof(u64), now(), false);
  const auto found = place.block.mbarriers.find(place.offset);
  if (found == place.block.mbarriers.end())
    fault("no mbarrier has been initialised at {:#x} of {}", place.offset, place.block.name());
  return found->second;
}

u8* Warp::access_shared(SharedPlace place, u32 bytes, Epoch epoch, bool writes, bool by_async_proxy,
                        const Clock* known) {
  u8* data = place.block.shared_bytes(place.offset, bytes);
  const auto race = place.block.history.record(place.offset, bytes, {epoch, pc_, writes, by_async_proxy},
                                               known != nullptr ? *known : clock);
  if (!race) return data;
  fault("a race on shared memory at {:#x} of {}: {} this {} after the {} by {}, at {}", race->offset,
        place.block.name(), race->lacks_only_proxy_fence ? "no fence.proxy.async orders" : "nothing orders",
        writes ? "write" : "read", race->earlier.writes ? "write" : "read",
        block.cluster.describe_actor(race->earlier.epoch.actor),
        grid.program.describe(grid.program.instructions[race->earlier.pc]));
}

}  // namespace kiln::sim
