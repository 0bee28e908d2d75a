// kiln warm: compiles graphs, recordings, a model or stale plans into the cache.
#include <llvm/ADT/StringRef.h>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/model/workload.h"
#include "api/session/access.h"
#include "api/session/recording.h"
#include "api/session/request.h"
#include "jit/support/fail.h"
#include "kiln/session.h"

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
  const std::optional<PlanSummary> record = store.summary(key);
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

// The graph of each stale plan for the session's GPU, with the sizes that the plan served.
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

int parse_jobs(const std::string& text) {
  constexpr int max_jobs = 1024;
  const std::int64_t jobs = text.empty() ? 0 : parse_count(text).value_or(-1);
  if (jobs < 0 || jobs > max_jobs) {
    fail(ErrorCode::invalid_argument,
         "--jobs is {}, but must be from 1 to {}, or 0 for one on each processor", text, max_jobs);
  }
  return static_cast<int>(jobs);
}

DType parse_activation_dtype(const std::string& text) {
  const DType dtype = parse_dtype(text);
  if (dtype != DType::bf16 && dtype != DType::f16 && dtype != DType::f32) {
    fail(ErrorCode::invalid_argument,
         "--dtype is {}, but must be bf16, f16 or f32; the config says whether weights are quantised", text);
  }
  return dtype;
}

struct ModelFlags {
  explicit ModelFlags(Flags& flags)
      : path(flags.text("model", "CONFIG", "Warm the model of this Hugging Face config.json")),
        ranks(flags.text("tp", "N", "The model's ranks of tensor parallelism (default: 1)")),
        dtype(flags.text("dtype", "DTYPE",
                         "The model's activations (default: f16 if the config says so, else bf16)")),
        max_tokens(flags.text("max-tokens", "N", "The model's most tokens in a step (default: 8192)")),
        fused_qkv(flags.toggle("fused-qkv", "The model projects q, k and v with one GEMM")) {}

  model::Deployment deployment() const {
    if (path.empty() && (fused_qkv || !ranks.empty() || !dtype.empty() || !max_tokens.empty()))
      fail(ErrorCode::invalid_argument, "--tp, --dtype, --max-tokens and --fused-qkv need --model");
    model::Deployment result{.fused_qkv = fused_qkv};
    if (!ranks.empty()) result.ranks = parse_positive("tp", ranks);
    if (!dtype.empty()) result.dtype = parse_activation_dtype(dtype);
    if (!max_tokens.empty()) result.max_tokens = parse_positive("max-tokens", max_tokens);
    return result;
  }

  const std::string &path, &ranks, &dtype, &max_tokens;
  const bool& fused_qkv;
};

struct TuneFlags {
  explicit TuneFlags(Flags& flags)
      : tune(flags.toggle("tune", "Also time the candidates on the GPU, and keep the fastest")),
        candidates(flags.text("candidates", "N", "How many ranked plans --tune times (default: 8)")),
        budget(flags.text("budget", "MS", "Milliseconds that --tune times each bucket for (default: 200)")) {}

  std::optional<TuneOptions> options() const {
    if (!tune && (!candidates.empty() || !budget.empty()))
      fail(ErrorCode::invalid_argument, "--candidates and --budget need --tune");
    TuneOptions result;
    if (!candidates.empty()) result.candidates = parse_positive("candidates", candidates);
    if (!budget.empty()) result.budget = std::chrono::milliseconds(parse_positive("budget", budget));
    return tune ? std::optional(result) : std::nullopt;
  }

  const bool& tune;
  const std::string &candidates, &budget;
};

void print_graphs(const std::vector<Graph>& graphs) {
  Table rows{{"GRAPH", "SIZES"}};
  for (const Graph& graph : graphs) {
    const auto values = [](const auto& entry) { return entry.first + "=" + join(entry.second, ","); };
    rows.push_back({graph.name(), graph.dims().empty() ? "-" : join(graph.dims(), " ", values)});
  }
  print_table(std::move(rows));
}

void print_result(const WarmResult& result, bool tuned) {
  if (!result.plans.empty()) print_plans(result.plans);
  print("{}: {} already cached, {} compiled{}", counted(std::ssize(result.plans), "plan"), result.hits,
        counted(result.compiled, "kernel"),
        tuned ? ", " + counted(result.timed, "candidate") + " timed" : "");
}

}  // namespace

ExitStatus warm(const Invocation& invocation) {
  Flags flags;
  const GraphFlags graph_flags(flags);
  const auto& jobs = flags.text("jobs", "N", "Compiles at once (default: one on each processor)");
  const bool& dry_run = flags.toggle("dry-run", "List the graphs and their sizes, and compile nothing");
  const bool& stale = flags.toggle("stale", "Rebuild the plans that other builds of Kiln made");
  const ModelFlags model(flags);
  const TuneFlags tune(flags);
  const std::vector<std::string> paths = flags.parse(invocation, {"GRAPH", 0, Flags::unlimited});
  const model::Deployment deployment = model.deployment();
  const std::optional<TuneOptions> tuning = tune.options();
  if (paths.empty() && model.path.empty() && !stale)
    fail(ErrorCode::invalid_argument, "usage: kiln warm GRAPH... | --model CONFIG | --stale [FLAGS]");
  std::optional<Progress> progress;
  const auto show_progress = [&](const PlanInfo& plan, int count, int total) {
    progress->show(count, total, plan.name + " " + plan.sizes);
  };
  const WarmOptions options{.jobs = parse_jobs(jobs), .progress = show_progress};
  // An image that forbids its server to compile is still warmed with this command.
  const Session session = flags.open_session(/*compile=*/true);

  std::vector<GraphSource> sources;
  std::vector<model::Skipped> skipped;
  const auto add = [&](const std::string& origin, model::Workload workload) {
    for (Graph& graph : workload.graphs) graph_flags.constrain(graph);
    if (!dry_run) model::skip_unserved(workload, SessionAccess::gpu(session), SessionAccess::mode(session));
    sources.push_back({origin, std::move(workload.graphs)});
    skipped.insert(skipped.end(), workload.skipped.begin(), workload.skipped.end());
  };
  for (const std::string& path : paths) {
    sources.push_back({path, read_graphs(path, SessionAccess::log(session))});
    for (Graph& graph : sources.back().graphs) graph_flags.constrain(graph);
  }
  if (!model.path.empty()) add(model.path, model::load_workload(model.path, deployment));
  if (stale) add("the stale plans", stale_workload(session));
  const std::vector<Graph> graphs = with_dims(std::move(sources), graph_flags.dims);

  if (dry_run) {
    flags.json() ? print_json(graphs, skipped) : print_graphs(graphs);
  } else {
    progress.emplace();
    const WarmResult result = tuning ? session.tune(graphs, options, *tuning) : session.warm(graphs, options);
    progress.reset();
    flags.json() ? print_json(result, skipped) : print_result(result, tuning.has_value());
  }
  for (const model::Skipped& part : skipped) note("skipped {}: {}", part.name, part.reason);
  return done;
}

}  // namespace kiln::cli
