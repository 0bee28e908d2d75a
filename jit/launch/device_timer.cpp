// Captures the contenders in CUDA graphs, and replays them in turns.
#include "jit/launch/device_timer.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace kiln {
namespace {

// Starting a replay costs a few microseconds, which vanish beside this.
constexpr double least_replay_us = 1500;
constexpr int most_runs_per_replay = 1024;
constexpr double least_rounds = 5;
constexpr double most_rounds = 1000;

class Replay {
 public:
  Replay(const DeviceStream& stream, const Contender& contender, int copies) {
    capture(stream, contender, copies, 1);
    const DeviceEvent start(stream);
    graph_->replay();
    const DeviceEvent end(stream);
    stream.synchronize();
    const double lap_us = std::max(end.microseconds_since(start), 1.0);
    const int laps = std::clamp(static_cast<int>(std::ceil(least_replay_us / lap_us)), 1,
                                std::max(most_runs_per_replay / copies, 1));
    if (laps > 1) capture(stream, contender, copies, laps);
    estimate_us_ = lap_us * laps;
  }

  void run() const { graph_->replay(); }
  int runs() const { return runs_; }
  double estimate_us() const { return estimate_us_; }

 private:
  void capture(const DeviceStream& stream, const Contender& contender, int copies, int laps) {
    runs_ = copies * laps;
    graph_.emplace(stream, [&] {
      for (int i = 0; i < runs_; ++i) contender(i % copies);
    });
    // The first replay also uploads the graph.
    graph_->replay();
  }

  std::optional<DeviceGraph> graph_;
  int runs_ = 0;
  double estimate_us_ = 0;
};

}  // namespace

std::vector<double> time_in_turns(const DeviceStream& stream, std::span<const Contender> contenders,
                                  int copies, double budget_ms_each) {
  if (contenders.empty()) return {};
  std::vector<Replay> replays;
  double round_us = 0;
  for (const Contender& contender : contenders) {
    round_us += replays.emplace_back(stream, contender, copies).estimate_us();
  }
  const double budget_us = budget_ms_each * 1000 * static_cast<double>(replays.size());
  const int rounds = static_cast<int>(std::clamp(budget_us / round_us, least_rounds, most_rounds));

  // Everything is queued before anything is awaited, behind one replay that is not timed, so that the GPU
  // never waits for the host between two events.
  replays.back().run();
  std::vector<DeviceEvent> marks;
  marks.emplace_back(stream);
  for (int round = 0; round < rounds; ++round) {
    for (const Replay& replay : replays) {
      replay.run();
      marks.emplace_back(stream);
    }
  }
  stream.synchronize();

  std::vector<double> medians;
  for (std::size_t i = 0; i < replays.size(); ++i) {
    std::vector<double> times;
    for (std::size_t mark = i; mark + 1 < marks.size(); mark += replays.size()) {
      times.push_back(marks[mark + 1].microseconds_since(marks[mark]) / replays[i].runs());
    }
    std::nth_element(times.begin(), times.begin() + rounds / 2, times.end());
    medians.push_back(times[rounds / 2]);
  }
  return medians;
}

}  // namespace kiln
