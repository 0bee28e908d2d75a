// What lies behind Plan and Launch: the checked way and the bare way to run a graph.
#include "api/session/plan.h"
#include <algorithm>
#include "api/session/resolve.h"
#include "jit/engines/emit.h"
#include "jit/support/fail.h"
#include "kiln/plan.h"

namespace kiln {

TensorView::TensorView(const void* address, DType type, List<std::int64_t> extents,
                       List<std::int64_t> strides, int ordinal)
    : data(address), dtype(type), device(ordinal), rank(static_cast<int>(extents.size())) {
  if (extents.size() > max_rank) {
    fail(ErrorCode::invalid_argument, "a tensor has {} axes, but the limit is {}", extents.size(), max_rank);
  }
  if (!strides.empty() && strides.size() != extents.size()) {
    fail(ErrorCode::invalid_argument, "a tensor has {} extents but {} strides", extents.size(),
         strides.size());
  }
  std::uint64_t inner = 1;  // may wrap: a plan refuses such sizes
  for (int axis = rank - 1; axis >= 0; --axis) {
    shape[axis] = extents[axis];
    stride[axis] = strides.empty() ? static_cast<std::int64_t>(inner) : strides[axis];
    inner *= extents[axis];
  }
}

void check_workspace(const Workspace& workspace, std::size_t needed) {
  if (needed == 0) return;
  if (workspace.data == nullptr || workspace.bytes < needed) {
    fail(ErrorCode::invalid_argument,
         "the workspace has {} bytes, but these sizes need {}; ask the plan for its workspace_bytes",
         workspace.data == nullptr ? 0 : workspace.bytes, needed);
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data) % workspace_alignment != 0) {
    fail(ErrorCode::invalid_argument, "the workspace's address {} is not a multiple of {} bytes",
         workspace.data, workspace_alignment);
  }
}

Plan::State::State(std::shared_ptr<SessionState> owner, const Graph& graph, const PlanOptions& options)
    : session(std::move(owner)),
      request(std::make_shared<Request>(graph, options.name)),
      signature(request->def()) {}

const Executable& Plan::State::load(Values symbols, int device, const std::shared_ptr<const Request>& wanted,
                                    const Executable* replaced) {
  const Resolution found =
      resolve(*session, wanted, symbols, {.device = device, .without_vendors = replaced != nullptr});
  auto loaded = std::make_unique<Executable>(session->machine(), found.request->bind(found.record->variant),
                                             found.record->kernels, session->gpu(), device,
                                             request->def().symbols, symbols);
  return executables_.insert(request->bucket(symbols), std::move(loaded), replaced);
}

// The plan is asked for by name, so that the cache keeps the first choice for whole GPUs.
const Executable& Plan::State::replace(const Executable& refused, const ClusterRefused& refusal,
                                       Values symbols, int device) {
  const Problem& problem = request->problem();
  // The steps before the refused one have run, and may have overwritten an input.
  const bool can_repeat = refused.variant().steps.front().shape.cluster == refusal.blocks ||
                          std::all_of(problem.tensors.begin(), problem.tensors.end(),
                                      [](const TensorDef& tensor) { return tensor.alias < 0; });
  if (!can_repeat || !request->forced_name().empty()) throw refusal;
  const Partition parts = partition(problem);
  for (const Mode mode : {session->mode, Mode::fallback}) {
    // Under batch invariance, the other mode's plans would round otherwise.
    if (mode != session->mode && problem.constraints.batch_invariant) break;
    for (const PlanSpec& plan :
         rank_plans(parts, session->gpu(), request->ranges(request->bucket(symbols)), mode).plans) {
      if (plan.calls_vendor()) continue;
      const Variant variant = request->bind(emit_plan(parts, session->gpu(), plan).variant);
      const bool fits = std::all_of(variant.steps.begin(), variant.steps.end(),
                                    [&](const Step& step) { return step.shape.cluster < refusal.blocks; });
      if (!fits ||
          std::cmp_greater(variant.workspace_bytes.evaluate(symbols), refused.workspace_bytes(symbols)))
        continue;
      session->log(LogLevel::info, "{}: {}; going on with {}", request->def().name, refusal.what(),
                   variant.name);
      return load(symbols, device, std::make_shared<Request>(request->graph(), variant.name), &refused);
    }
  }
  throw refusal;
}

const Executable* Plan::State::without_workspace(const Executable& chosen, Values symbols, int device) {
  if (!request->forced_name().empty() || session->pins.find(*request, symbols, session->gpu()) != nullptr ||
      request->problem().constraints.batch_invariant)
    return nullptr;
  if (chosen.variant().calls_vendor()) return &load(symbols, device, request, &chosen);

  const std::string general = "general_gemm";
  const Partition parts = partition(request->problem());
  if (!session->may_compile || parts.groups.size() != 1 || parts.groups[0].kind != FusionKind::matmul)
    return nullptr;
  const Variant variant =
      emit_plan(parts, session->gpu(), resolve_plan(parts, session->gpu(), general)).variant;
  if (request->bind(variant).workspace_bytes.evaluate(symbols) > 0) return nullptr;
  session->log(LogLevel::warning, "{}: with no workspace, {} runs in place of the faster {}",
               request->def().name, general, chosen.variant().name);
  return &load(symbols, device, std::make_shared<Request>(request->graph(), general), &chosen);
}

std::size_t Plan::State::workspace_bytes(Values symbols, int device) {
  const Executable* known = executables_.find(request->bucket(symbols));
  if (known == nullptr && session->gpu_is_named) {
    const Resolution found = resolve(*session, request, symbols, {});
    return found.request->bind(found.record->variant).workspace_bytes.evaluate(symbols);
  }
  // Loading decides which plan will run, should the driver refuse the first.
  if (known == nullptr) known = &load(symbols, ContextScope(session->machine(), device).device(), request);
  return known->workspace_bytes(symbols);
}

int Plan::State::device_of(Signature::Views views) const {
  const auto ordinal = [&](const TensorView* view) { return session->machine().ordinal(view->device); };
  for (std::size_t tensor = 1; tensor < views.size(); ++tensor) {
    if (views[tensor]->device == views[0]->device || ordinal(views[tensor]) == ordinal(views[0])) continue;
    const std::vector<std::string>& names = request->def().tensor_names;
    fail(ErrorCode::invalid_argument, "{}: it is on device {}, but {} is on device {}; move them to one",
         names[tensor], ordinal(views[tensor]), names[0], ordinal(views[0]));
  }
  return views[0]->device;
}

void Plan::State::execute(Signature::Views views, Stream stream, Workspace workspace) {
  const SymbolValues symbols = signature.solve(views);
  std::array<const void*, max_tensors> storage;
  for (std::size_t tensor = 0; tensor < views.size(); ++tensor) storage[tensor] = views[tensor]->data;
  const Addresses addresses{{storage.data(), views.size()}, workspace.data};
  signature.check_addresses(addresses.tensors, symbols);
  signature.check_aliases(addresses.tensors, symbols);

  const int device = device_of(views);
  const ContextScope scope(session->machine(), device);
  const Executable& chosen = executable(symbols, scope.device());
  chosen.make_ready(scope.device());
  chosen.check_limits(symbols);
  const std::size_t needed = chosen.workspace_bytes(symbols);
  if (needed > 0 && workspace.data == nullptr &&
      without_workspace(chosen, symbols, scope.device()) != nullptr)
    return execute(views, stream, workspace);
  check_workspace(workspace, needed);
  try {
    chosen.launch(symbols, addresses, stream);
  } catch (const ClusterRefused& refusal) {
    replace(chosen, refusal, symbols, scope.device());
    execute(views, stream, workspace);
  }
}

Plan::Plan(std::shared_ptr<State> state) : state_(std::move(state)) {}

void Plan::execute(List<TensorView> tensors, Stream stream, Workspace workspace) const {
  Signature::ViewArray storage;
  state_->execute(state_->signature.arrange(tensors, storage), stream, workspace);
}

void Plan::execute(List<NamedView> tensors, Stream stream, Workspace workspace) const {
  Signature::ViewArray storage;
  state_->execute(state_->signature.arrange(tensors, storage), stream, workspace);
}

Launch Plan::prepare(List<Dim> dims, int device) const {
  const SymbolValues symbols = state_->signature.rules().read(dims);
  state_->signature.rules().check_layouts(symbols);
  const ContextScope scope(state_->session->machine(), device);
  LaunchBlock block(state_->executable(symbols, scope.device()), symbols, scope.device());
  return SessionAccess::wrap(
      std::make_unique<SessionAccess::LaunchState>(SessionAccess::LaunchState{state_, std::move(block)}));
}

std::size_t Plan::workspace_bytes(List<Dim> dims) const {
  const SymbolValues symbols = state_->signature.rules().read(dims);
  state_->signature.rules().check_layouts(symbols);
  return state_->workspace_bytes(symbols, current_device);
}

std::size_t Plan::workspace_bytes_for(List<TensorView> tensors) const {
  Signature::ViewArray storage;
  const Signature::Views views = state_->signature.arrange(tensors, storage);
  return state_->workspace_bytes(state_->signature.solve(views), state_->device_of(views));
}

// Within a bucket the workspace never falls as a size grows, so each bucket's largest sizes decide.
std::size_t Plan::max_workspace_bytes(List<Dim> dims) const {
  const SymbolValues largest = state_->signature.rules().read(dims);
  const Values symbols = largest;
  std::vector<std::vector<std::int64_t>> choices;
  for (const Request::Bucketed& axis : state_->request->bucketed()) {
    choices.push_back(one_per_bucket(axis.bounds, 0, symbols[axis.symbol]));
  }
  std::size_t bytes = 0;
  for_each_combination(*state_->request, choices, {symbols.begin(), symbols.end()}, [&](Values corner) {
    bytes = std::max(bytes, state_->workspace_bytes(corner, current_device));
  });
  return bytes;
}

const Graph& Plan::graph() const { return state_->request->graph(); }

Launch::Launch(std::unique_ptr<State> state) : state_(std::move(state)) {}
Launch::Launch(Launch&& other) noexcept = default;
Launch& Launch::operator=(Launch&& other) noexcept = default;
Launch::~Launch() = default;

void Launch::run(List<const void*> addresses, Stream stream, Workspace workspace) {
  LaunchBlock& block = state_->block;
  state_->plan->signature.check_addresses(addresses, block.values());
  const std::size_t needed = block.workspace_bytes();
  if (needed > 0 && workspace.data == nullptr) {
    if (const Executable* next =
            state_->plan->without_workspace(block.executable(), block.values(), block.device())) {
      block = LaunchBlock(*next, block.values(), block.device());
      return run(addresses, stream, workspace);
    }
  }
  check_workspace(workspace, needed);
  try {
    block.run({addresses, workspace.data}, stream);
  } catch (const ClusterRefused& refusal) {
    const Executable& next =
        state_->plan->replace(block.executable(), refusal, block.values(), block.device());
    block = LaunchBlock(next, block.values(), block.device());
    run(addresses, stream, workspace);
  }
}

void Launch::resize(List<Dim> dims) {
  const SymbolRules& rules = state_->plan->signature.rules();
  SymbolValues symbols(state_->block.values());
  rules.assign(dims, symbols);
  rules.check_layouts(symbols);
  state_->block.resize(symbols);
}

std::size_t Launch::workspace_bytes() const { return state_->block.workspace_bytes(); }

const std::string& Launch::name() const { return state_->block.executable().variant().name; }

}  // namespace kiln
