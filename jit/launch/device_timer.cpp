// Captures the candidates in CUDA graphs, and replays them.
#include "jit/launch/device_timer.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace kiln {
namespace {

// Starting a replay costs a few microseconds, which vanish beside this.
constexpr double least_replay_us = 1500;
// As large as any known GPU's L2.
constexpr std::size_t eraser_bytes = std::size_t{128} << 20;
// These bound the nodes of a graph, and the events that wait on the stream.
constexpr int most_runs_per_replay = 1024;
constexpr double most_rounds = 1000;
// Enough for a median to pass over two disturbed rounds.
constexpr double least_rounds = 5;
// On an H100, GEMMs from about this long ran into the power limit, and the clock took this long to follow.
constexpr double least_sustained_us = 40, least_settling_us = 50'000;

class Replay {
 public:
  Replay(const DeviceStream& stream, const Candidate& candidate, int copies) {
    capture(stream, candidate, copies, 1);
    const DeviceEvent start(stream);
    graph_->replay();
    const DeviceEvent end(stream);
    stream.synchronize();
    const double cycle_us = std::max(end.microseconds_since(start), 1.0);
    const int cycles = std::clamp(static_cast<int>(std::ceil(least_replay_us / cycle_us)), 1,
                                  std::max(most_runs_per_replay / copies, 1));
    if (cycles > 1) capture(stream, candidate, copies, cycles);
    estimate_us_ = cycle_us * cycles;
  }

  void run() const { graph_->replay(); }
  int runs() const { return runs_; }
  double estimate_us() const { return estimate_us_; }

 private:
  void capture(const DeviceStream& stream, const Candidate& candidate, int copies, int cycles) {
    runs_ = copies * cycles;
    graph_.emplace(stream, [&] {
      for (int i = 0; i < runs_; ++i) candidate(i % copies);
    });
    // The first replay also uploads the graph.
    graph_->replay();
  }

  std::optional<DeviceGraph> graph_;
  int runs_ = 0;
  double estimate_us_ = 0;
};

// Each candidate settles and is then timed, alone, in the order A B B A, which cancels a steady drift.
std::vector<double> time_sustained(const DeviceStream& stream, const std::vector<Replay>& replays,
                                   double budget_ms_each) {
  const double run_us = std::max(budget_ms_each * 1000 / 4, least_settling_us);
  const auto sustain = [&](const Replay& replay) {
    const int count = static_cast<int>(std::ceil(run_us / replay.estimate_us()));
    for (int i = 0; i < count; ++i) replay.run();
    return count * replay.runs();
  };
  // A GPU that has been idle is allowed more power at first.
  for (const Replay& replay : replays) sustain(replay);
  std::vector<double> means(replays.size());
  for (std::size_t turn = 0; turn < 2 * replays.size(); ++turn) {
    const std::size_t index = std::min(turn, 2 * replays.size() - 1 - turn);
    sustain(replays[index]);
    const DeviceEvent start(stream);
    const int runs = sustain(replays[index]);
    const DeviceEvent end(stream);
    stream.synchronize();
    means[index] += end.microseconds_since(start) / runs / 2;
  }
  return means;
}

}  // namespace

std::vector<double> time_candidates(const DeviceStream& stream, std::span<const Candidate> candidates,
                                    int copies, double budget_ms_each) {
  if (candidates.empty()) return {};
  std::vector<Replay> replays;
  double round_us = 0;
  for (const Candidate& candidate : candidates) {
    round_us += replays.emplace_back(stream, candidate, copies).estimate_us();
  }
  const auto is_long = [](const Replay& replay) {
    return replay.estimate_us() >= least_sustained_us * replay.runs();
  };
  if (std::all_of(replays.begin(), replays.end(), is_long))
    return time_sustained(stream, replays, budget_ms_each);

  const double budget_us = budget_ms_each * 1000 * static_cast<double>(replays.size());
  const int rounds = static_cast<int>(std::clamp(budget_us / round_us, least_rounds, most_rounds));

  // Loads that ask to leave L2 first never displace what another candidate left there, and would go on
  // hitting it. So L2 is overwritten before each replay. Everything is queued before anything is awaited,
  // behind one replay that is not timed, so that the GPU never waits for the host between two events.
  const DeviceBuffer eraser(stream, eraser_bytes);
  replays.back().run();
  std::vector<DeviceEvent> starts;
  std::vector<DeviceEvent> ends;
  for (int round = 0; round < rounds; ++round) {
    for (const Replay& replay : replays) {
      stream.driver().check(
          stream.driver().fill_bytes(device_pointer(eraser.data()), 0, eraser_bytes, stream.get()),
          "clearing L2");
      starts.emplace_back(stream);
      replay.run();
      ends.emplace_back(stream);
    }
  }
  stream.synchronize();

  std::vector<double> medians;
  for (std::size_t i = 0; i < replays.size(); ++i) {
    std::vector<double> times;
    for (std::size_t mark = i; mark < starts.size(); mark += replays.size()) {
      times.push_back(ends[mark].microseconds_since(starts[mark]) / replays[i].runs());
    }
    std::nth_element(times.begin(), times.begin() + rounds / 2, times.end());
    medians.push_back(times[rounds / 2]);
  }
  return medians;
}

}  // namespace kiln
