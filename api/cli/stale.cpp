// Recovers the graphs and sizes of stale plans.
#include "api/cli/stale.h"

#include <llvm/ADT/StringRef.h>

#include "api/cli/graphs.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"
#include "api/session/request.h"
#include "jit/support/fail.h"

namespace kiln::cli {
namespace {

// "batch=1,keys=16385.." as the values of --dim. A bucket with no upper end is warmed at its lower one.
std::vector<std::string> dims_of(std::string_view sizes) {
  std::vector<std::string> dims;
  for (const llvm::StringRef item : items_of(sizes)) dims.push_back(item.rtrim('.').str());
  return dims;
}

// The sizes are read as ranges, because this build may divide them into other buckets.
Graph recover(Store& store, const Key& key) {
  const std::optional<PlanRecord> record = store.find_plan(key);
  if (!record) fail(ErrorCode::storage, "its entry cannot be read");
  Graph graph = Graph::from_json(record->graph);
  GraphAccess::def(graph).dims.clear();
  graph = with_dims({{"graph", {graph}}}, dims_of(record->sizes)).front();

  const Request request(graph, "");
  for (const Request::Bucketed& axis : request.bucketed()) {
    const std::string& symbol = request.size_name(axis.size);
    if (graph.dims().contains(symbol)) continue;
    fail(ErrorCode::invalid_argument, "it has no range of {}, as when a plan is forced by name", symbol);
  }
  return graph;
}

}  // namespace

model::Workload stale_workload(const Session& session) {
  const std::string gpu = SessionAccess::gpu(session).name;
  model::Workload workload;
  std::map<std::string, int> other_gpus;
  session.list([&](const PlanInfo& plan) {
    if (!plan.stale) return;
    if (plan.gpu != gpu) {
      ++other_gpus[plan.gpu];
      return;
    }
    try {
      workload.graphs.push_back(recover(SessionAccess::store(session), Key::from_hex(plan.key).value()));
    } catch (const Error& error) {
      workload.skipped.push_back({fmt::format("{} ({})", plan.name, plan.key), error.what()});
    }
  });
  for (const auto& [name, count] : other_gpus) {
    workload.skipped.push_back({fmt::format("{} for {}", counted(count, "stale plan"), name),
                                fmt::format("this run is for {}; choose the GPU with --gpu", gpu)});
  }
  return workload;
}

}  // namespace kiln::cli
