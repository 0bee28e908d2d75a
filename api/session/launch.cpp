// The bare way to run a graph.
#include "api/session/plan_state.h"

namespace kiln {

Launch::Launch(std::unique_ptr<State> state) : state_(std::move(state)) {}
Launch::Launch(Launch&& other) noexcept = default;
Launch& Launch::operator=(Launch&& other) noexcept = default;
Launch::~Launch() = default;

void Launch::run(List<const void*> addresses, Stream stream, Workspace workspace) {
  LaunchBlock& block = state_->block;
  state_->plan->signature.check_addresses(addresses, block.values());
  check_workspace(workspace, block.workspace_bytes());
  block.run({addresses, workspace.data}, stream);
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
