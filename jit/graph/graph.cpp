// A graph's lifetime, its name, its constraints and the values of its symbols.
#include <algorithm>
#include <chrono>

#include "jit/graph/layout.h"
#include "jit/graph/ops/rules.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// Graphs that live together differ in address, and graphs at one address differ in time.
std::uint64_t new_identity(const GraphDef& graph) {
  constexpr std::uint64_t spread = 0x9e3779b97f4a7c15;
  return reinterpret_cast<std::uintptr_t>(&graph) * spread +
         std::chrono::steady_clock::now().time_since_epoch().count();
}

bool is_extent(const GraphDef& graph, int symbol) {
  return std::any_of(graph.values.begin(), graph.values.end(), [&](const ValueDef& value) {
    return std::find(value.shape.begin(), value.shape.end(), Expr::variable(symbol)) != value.shape.end();
  });
}

void check_largest_sizes(const Rules& rules, const DimValues& dims) {
  const GraphDef& graph = rules.graph();
  std::vector<std::int64_t> largest;
  for (const std::string& symbol : graph.symbols) {
    const auto found = dims.find(symbol);
    largest.push_back(found == dims.end() ? 1
                                          : *std::max_element(found->second.begin(), found->second.end()));
  }
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (fits_memory(rules.shape(value), largest)) continue;
    rules.refuse("at these sizes {} is over the limit of 2^48 bytes", rules.describe(value));
  }
  for (int index = 0; index < std::ssize(graph.tensors); ++index) {
    const TensorDef& tensor = graph.tensors[index];
    if (Layout{graph.shape_of(index), tensor.strides, tensor.dtype}.span_bytes(largest) > max_tensor_bytes) {
      rules.refuse("at these sizes {} spans more than the limit of 2^48 bytes",
                   quote(graph.tensor_names[index]));
    }
  }
}

}  // namespace

ValueId GraphAccess::id(const GraphDef& def, Value value) {
  if (value.index_ >= std::ssize(def.values) || def.value_origins[value.index_] != value.graph_) {
    fail(ErrorCode::invalid_graph, "a value of another graph was given to the graph {}", quote(def.name));
  }
  return value.index_;
}

Graph::Graph(std::string name) : def_(std::make_unique<GraphDef>()) {
  Rules(*def_, "the graph's name").check_name(name);
  def_->name = std::move(name);
  def_->identity = new_identity(*def_);
}

Graph::Graph(const Graph& other) : def_(std::make_unique<GraphDef>(*other.def_)) {
  def_->identity = new_identity(*def_);
}

Graph::Graph(Graph&& other) noexcept = default;

Graph& Graph::operator=(Graph other) noexcept {
  def_.swap(other.def_);
  return *this;
}

Graph::~Graph() = default;

const std::string& Graph::name() const { return def_->name; }

std::vector<std::string> Graph::tensor_names() const { return def_->tensor_names; }

const DimValues& Graph::dims() const { return def_->dims; }

const Constraints& Graph::constraints() const { return def_->constraints; }

void Graph::set_constraints(const Constraints& constraints) {
  if (constraints.max_sms < 0) {
    Rules(*def_, "constraints")
        .refuse("max_sms is {}, but must be positive, or 0 for all", constraints.max_sms);
  }
  def_->constraints = constraints;
}

void Graph::set_dims(std::string_view symbol, std::vector<std::int64_t> values) {
  const Rules rules(*def_, "dims");
  const std::vector<std::string>& symbols = def_->symbols;
  const auto found = std::find(symbols.begin(), symbols.end(), symbol);
  if (found == symbols.end()) {
    rules.refuse("{} is not a symbol of any tensor{}", quote(symbol),
                 suggest(symbol, {symbols.begin(), symbols.end()}));
  }
  if (values.empty()) rules.refuse("{} has no values", symbol);
  const std::int64_t most =
      is_extent(*def_, static_cast<int>(found - symbols.begin())) ? max_extent : max_tensor_bytes;
  for (const std::int64_t value : values) {
    if (value < 0 || value > most) rules.refuse("{} is {}, but must be from 0 to {}", symbol, value, most);
  }

  DimValues dims = def_->dims;
  dims[*found] = std::move(values);
  std::int64_t combinations = 1;
  for (const auto& entry : dims) {
    combinations *= std::ssize(entry.second);
    if (combinations > max_dim_combinations) {
      rules.refuse("the values make more than the limit of {} combinations", max_dim_combinations);
    }
  }
  check_largest_sizes(rules, dims);
  def_->dims = std::move(dims);
}

}  // namespace kiln
