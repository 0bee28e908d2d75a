// The candidates that the tuner times for each bucket, and the sizes that it times them at.
#include "api/tuning/candidates.h"
#include <algorithm>
#include <array>
#include <cmath>
#include "api/session/assembler.h"
#include "api/session/resolve.h"
#include "jit/engines/emit.h"
#include "jit/fusion/partition.h"
#include "jit/graph/ops/attention_rules.h"
#include "jit/launch/device_handles.h"
#include "jit/launch/slots.h"
#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln::tuning {
namespace {

class Completion {
 public:
  explicit Completion(const Target& target) : symbols(target.symbols), graph_(target.request->def()) {
    // The far end of the last bucket, such as a batch of thousands of long caches, may fit no GPU.
    for (const Request::Bucketed& axis : target.request->bucketed())
      symbols[axis.symbol] = std::min(symbols[axis.symbol], 2 * axis.bounds.end()[-2]);
    for (const Node& node : graph_.nodes) {
      if (attention_of(node.op) != nullptr) size_sequences(node);
    }
    for (int tensor = 0; tensor < std::ssize(graph_.tensors); ++tensor) pack(tensor);
  }

  std::vector<std::int64_t> symbols;

 private:
  std::int64_t value_of(const Expr& size) const {
    for (const int symbol : size.variables()) {
      if (symbols[symbol] != Target::unset) continue;
      fail(ErrorCode::invalid_argument, "{0} has no value; list one in \"dims\", or give --dim {0}=128",
           graph_.symbols[symbol]);
    }
    return size.evaluate(symbols);
  }

  void suggest(const Expr& size, std::int64_t value) {
    const auto symbol = size.as_variable();
    if (symbol && symbols[*symbol] == Target::unset) symbols[*symbol] = value;
  }

  void size_sequences(const Node& node) {
    using enum AttentionOp::Input;
    const auto has = [&](int input) { return node.inputs[input] != no_value; };
    const auto shape = [&](int input) -> const Shape& { return graph_.values[node.inputs[input]].shape; };
    const std::int64_t sequences =
        has(cu_seqlens_q) ? value_of(shape(cu_seqlens_q)[0]) - 1 : value_of(shape(q)[0]);
    if (has(cu_seqlens_kv)) suggest(shape(cu_seqlens_kv)[0], sequences + 1);
    for (const int input : inputs_by_sequence(graph_, node.inputs)) suggest(shape(input)[0], sequences);
    if (!has(page_table)) return;
    suggest(shape(k)[0], sequences * value_of(shape(page_table)[1]));
  }

  // Row-major, but for a contiguous axis that the graph puts elsewhere.
  void pack(int tensor) {
    const TensorDef& declared = graph_.tensors[tensor];
    const Shape& shape = graph_.shape_of(tensor);
    std::int64_t reach = 1;
    for (const bool is_contiguous : {true, false}) {
      for (std::size_t axis = shape.size(); axis-- > 0;) {
        const Expr& stride = declared.strides[axis];
        const std::int64_t extent = value_of(shape[axis]);
        if ((stride == 1) != is_contiguous) continue;
        suggest(stride, round_up(reach, std::max(declared.align * 8 / dtype_bits(declared.dtype), 1)));
        reach = std::max(reach, (stride * extent).evaluate(symbols));
      }
    }
  }

  const GraphDef& graph_;
};

}  // namespace

std::vector<std::int64_t> sizes_to_tune(const Target& target) { return Completion(target).symbols; }

namespace {

constexpr int most_suggestions = 4;

// What the engine's library suggests for one fusion group, if it is installed.
std::vector<KnobValues> suggestions(Machine& machine, const Request& request, Values symbols,
                                    const GpuProfile& gpu, const Engine& engine, const FusionGroup& fusion) {
  PlanBuilder probe(request.problem(), gpu, {});
  if (engine.vendor == nullptr || Choice(engine).emit(fusion, probe)) return {};
  const Step step = request.bind(probe.finish("").variant).steps.front();
  if (step.shape.grid[0].evaluate(symbols) == 0) return {};
  // The library looks only at the addresses' alignment.
  const auto* address = reinterpret_cast<const void*>(unused_address);
  std::array<ParamLine, max_param_bytes / sizeof(ParamLine)> call{};
  for (const Slot& slot : step.table.slots)
    SlotWriter(slot).write(machine.driver(), symbols, address, call.data());
  try {
    return machine.library(*engine.vendor).suggest(call.data(), most_suggestions);
  } catch (const KernelRefused&) {
    return {};
  }
}

}  // namespace

std::vector<PlanSpec> vendor_plans(Machine& machine, const Request& request, Values symbols,
                                   const GpuProfile& gpu, const PlanSpec& own) {
  const Partition parts = partition(request.problem());
  std::vector<std::vector<Choice>> rivals;
  for (const FusionGroup& fusion : parts.groups) {
    std::vector<Choice>& choices = rivals.emplace_back();
    for (const Engine* engine : all_engines()) {
      for (KnobValues& algorithm : suggestions(machine, request, symbols, gpu, *engine, fusion))
        choices.emplace_back(*engine, std::move(algorithm));
    }
  }
  return with_rivals(own, rivals);
}

namespace {

void add_library_plans(SessionState& session, const Candidates& bucket, const Partition& parts,
                       const PlanSpec& leader, std::vector<PlanSpec>& plans) {
  const RelaxedCapture relaxed(session.machine().driver());
  const ContextScope scope(session.machine(), tuning_device(session));
  std::vector<PlanSpec> rivals =
      vendor_plans(session.machine(), *bucket.request, bucket.symbols, session.gpu(), plans.front());
  try {
    // Timings decide only if the rule's first choice is among them.
    if (leader.calls_vendor()) check_libraries(session, emit_plan(parts, session.gpu(), leader).variant);
    rivals.push_back(leader);
  } catch (const KernelRefused& error) {
    session.log(LogLevel::info, "{} is not tuned: {}", leader.name(), error.what());
  }
  for (PlanSpec& plan : rivals) {
    if (std::count(plans.begin(), plans.end(), plan) == 0) plans.push_back(std::move(plan));
  }
}

bool is_empty_or_pinned(SessionState& session, const Target& target) {
  const Request& request = *target.request;
  const auto is_empty = [&](const Request::Bucketed& axis) { return target.symbols[axis.symbol] == 0; };
  return std::any_of(request.bucketed().begin(), request.bucketed().end(), is_empty) ||
         session.pins.find(request, target.symbols, session.gpu()) != nullptr;
}

std::vector<PlanSpec> own_plans(const Ranking& ranking, std::size_t most) {
  std::vector<PlanSpec> plans;
  for (const PlanSpec& plan : ranking.plans) {
    if (plans.size() < most && !plan.calls_vendor()) plans.push_back(plan);
  }
  std::copy_n(ranking.unproven.begin(), std::min(ranking.unproven.size(), most), std::back_inserter(plans));
  return plans;
}

}  // namespace

void Candidates::drop_timed(Store& store) {
  for (const Timing& stored : store.timings(request->problem_key())) {
    const bool was_wanted =
        std::erase_if(untimed, [&](const Timing& wanted) { return wanted.repeats(stored); }) != 0;
    if (was_wanted && proven.empty() && std::isfinite(stored.time_us)) proven = stored.plan;
  }
}

void Candidates::skip(const Logger& log, const Error& error) const {
  log(LogLevel::warning, "{} is not tuned: {}", subject(), error.what());
}

std::vector<Candidates> list_candidates(SessionState& session, const std::vector<Target>& targets,
                                        int candidates) {
  std::vector<Candidates> buckets;
  const bool with_library = session.mode == Mode::best;
  for (const Target& target : targets) {
    const Request& request = *target.request;
    Candidates& bucket = buckets.emplace_back(Candidates{target.request, target.symbols});
    if (is_empty_or_pinned(session, target)) continue;
    const Partition parts = partition(request.problem());
    const Ranking ranking =
        rank_plans(parts, session.gpu(), request.ranges(request.bucket(target.symbols)), session.mode);
    std::vector<PlanSpec> plans = own_plans(ranking, candidates);
    if (plans.size() < (with_library ? 1 : 2)) continue;
    try {
      bucket.symbols = sizes_to_tune(target);
    } catch (const Error& error) {
      bucket.skip(session.log, error);
      continue;
    }
    if (with_library) add_library_plans(session, bucket, parts, ranking.plans.front(), plans);
    if (plans.size() < 2) continue;
    for (const PlanSpec& plan : plans) {
      bucket.untimed.push_back({request.problem_key(), candidate_key(parts, session.gpu(), plan), plan.name(),
                                request.concrete_sizes(bucket.symbols), session.gpu().name});
    }
    bucket.drop_timed(session.store);
  }
  return buckets;
}

int tuning_device(SessionState& session) {
  const int device = session.machine().ordinal(current_device);
  const std::string present = session.machine().profile(device).name;
  if (present == session.gpu().name) return device;
  fail(ErrorCode::unsupported, "plans for {} cannot be tuned on device {}, which is {}", session.gpu().name,
       device, present);
}

}  // namespace kiln::tuning
