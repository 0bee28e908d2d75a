// Compares each access to shared memory with those before it.
#include "test/simulator/races.h"

#include <algorithm>

namespace kiln::sim {
namespace {

void join_times(std::vector<u32>& times, const std::vector<u32>& others) {
  if (times.size() < others.size()) times.resize(others.size());
  for (std::size_t i = 0; i < others.size(); ++i) times[i] = std::max(times[i], others[i]);
}

}  // namespace

void Clock::advance(Epoch epoch) {
  if (seen_.size() <= epoch.actor) seen_.resize(epoch.actor + 1);
  seen_[epoch.actor] = std::max(seen_[epoch.actor], epoch.time);
}

void Clock::join(const Clock& other) {
  join_times(seen_, other.seen_);
  join_times(fenced_, other.fenced_);
}

// The granules stay uninitialised: the counts say which cells are in use.
AccessHistory::AccessHistory(u32 bytes)
    : granules_(std::make_unique_for_overwrite<Granule[]>(bytes / granule_bytes + 1)),
      counts_(bytes / granule_bytes + 1) {}

std::optional<Race> AccessHistory::record(u32 offset, u32 bytes, const Access& access, const Clock& clock) {
  Cell fresh{access.epoch.time, static_cast<u16>(access.epoch.actor), 0, static_cast<u32>(access.pc),
             access.by_async_proxy};
  const auto is_now = [&](const Cell& cell) { return cell.actor == fresh.actor && cell.time == fresh.time; };
  const auto race_with = [&](const Cell& cell, bool wrote, bool lacks_fence) {
    return Race{{{cell.actor, cell.time}, static_cast<int>(cell.pc), wrote}, offset, lacks_fence};
  };
  // Takes the place of what this access supersedes, or else of the oldest.
  const auto keep = [&](Cell* cells, u8& count, u32 capacity) {
    Cell merged = fresh;
    u32 kept = 0;
    for (u32 i = 0; i < count; ++i) {
      Cell cell = cells[i];
      if (is_now(cell)) merged.bytes |= std::exchange(cell.bytes, 0);
      if (access.writes || cell.actor == fresh.actor) cell.bytes &= ~fresh.bytes;
      if (cell.bytes != 0) cells[kept++] = cell;
    }
    if (kept == capacity) std::copy(cells + 1, cells + kept--, cells);
    cells[kept] = merged;
    count = kept + 1;
  };

  for (const u32 end = offset + bytes; offset < end; offset += bytes) {
    bytes = std::min(granule_bytes - offset % granule_bytes, end - offset);
    fresh.bytes = ((1U << bytes) - 1) << offset % granule_bytes;
    Granule& granule = granules_[offset / granule_bytes];
    Counts& counts = counts_[offset / granule_bytes];

    for (u32 i = 0; i < counts.writes; ++i) {
      const Cell& write = granule.writes[i];
      if ((write.bytes & fresh.bytes) == 0 || (access.writes && is_now(write))) continue;
      if (!clock.has_seen({write.actor, write.time})) return race_with(write, true, false);
      if (access.by_async_proxy && !access.writes && !write.by_async_proxy &&
          !clock.has_fenced({write.actor, write.time})) {
        return race_with(write, true, true);
      }
    }
    if (!access.writes) {
      keep(granule.reads, counts.reads, kept_reads);
      continue;
    }
    for (u32 i = 0; i < counts.reads; ++i) {
      const Cell& read = granule.reads[i];
      if ((read.bytes & fresh.bytes) != 0 && !clock.has_seen({read.actor, read.time}))
        return race_with(read, false, false);
    }
    if (bytes == granule_bytes) counts.reads = 0;
    keep(granule.writes, counts.writes, kept_writes);
  }
  return std::nullopt;
}

}  // namespace kiln::sim
