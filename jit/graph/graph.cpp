// A graph apart from its ops: its inputs and outputs, its constraints and the values of its symbols.
#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include "jit/graph/layout.h"
#include "jit/graph/ops/attention_rules.h"
#include "jit/graph/ops/rules.h"
#include "jit/graph/ops/scores.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// Graphs that live together differ in address, and graphs at one address differ in time.
std::uint64_t new_identity(const GraphDef& graph) {
  constexpr std::uint64_t spread = 0x9e3779b97f4a7c15;
  return reinterpret_cast<std::uintptr_t>(&graph) * spread +
         std::chrono::steady_clock::now().time_since_epoch().count();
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

// One new tensor. Unless it gets as far as add(), the symbols that it brought are taken back.
class Declaration : public Rules {
 public:
  Declaration(GraphDef& def, std::string_view role, std::string_view name)
      : Rules(def, fmt::format("{} {}", role, quote(name.substr(0, max_name_bytes)))),
        def_(def),
        name_(name),
        kept_symbols_(def.symbols.size()) {
    check_name(name);
    if (std::find(def.tensor_names.begin(), def.tensor_names.end(), name) != def.tensor_names.end()) {
      refuse("another tensor has this name");
    }
    if (def.tensors.size() >= max_tensors) refuse("a graph has at most {} inputs and outputs", max_tensors);
  }
  ~Declaration() { def_.symbols.resize(kept_symbols_); }

  int input_count() const {
    const auto is_input = [](const TensorDef& tensor) { return !tensor.is_output; };
    return static_cast<int>(std::count_if(def_.tensors.begin(), def_.tensors.end(), is_input));
  }

  Shape read_shape(List<Size> extents) {
    Shape result = read_extents(extents, symbol_reader());
    if (!fits_memory(result)) refuse("the shape {} is over the limit of 2^48 bytes", show(result));
    return result;
  }

  std::vector<Expr> read_strides(List<Size> strides, const Shape& extents) {
    if (strides.empty()) return row_major_strides(extents);
    if (strides.size() != extents.size()) {
      refuse("the shape {} needs {} strides, but there are {}", show(extents), extents.size(),
             strides.size());
    }
    return read_sizes("stride", strides, max_tensor_bytes, symbol_reader());
  }

  void check_span(const Layout& layout) const {
    std::array<std::int64_t, max_symbols> ones{};
    ones.fill(1);
    if (layout.span_bytes(ones) <= max_tensor_bytes) return;
    refuse("the shape {} with strides {} spans more than the limit of 2^48 bytes", show(layout.shape),
           show(layout.strides));
  }

  // Two elements share a byte, so no line may start or end inside one.
  void check_packing(const Layout& layout) const {
    if (layout.dtype != DType::e2m1) return;
    const int axis = layout.unit_axis();
    if (axis >= 0 && layout.shape[axis].as_constant().value_or(1) % 2 == 0) return;
    refuse(
        "e2m1 needs an axis of stride 1 with a fixed, even extent, but the shape is {} and the strides are "
        "{}",
        show(layout.shape), show(layout.strides));
  }

  int read_align(int asked, const Layout& layout) const {
    const int least = least_align(layout.dtype);
    int align = asked == 0 ? useful_align : asked;
    while (asked == 0 && align > least && layout.axis_breaking(align) >= 0) align /= 2;
    if (align < least || align > max_align || !std::has_single_bit(static_cast<unsigned>(align))) {
      refuse("align is {}, but must be a power of two from the element size, {}, to {}", align, least,
             max_align);
    }
    if (const int axis = layout.axis_breaking(align); axis >= 0) {
      refuse("the stride of axis {}, {} elements of {}, is no multiple of the alignment, {} bytes", axis,
             show(layout.strides[axis]), dtype_name(layout.dtype), align);
    }
    return align;
  }

  int read_alias(std::string_view alias, const Shape& extents, DType dtype) const {
    const std::vector<std::string_view> inputs(def_.tensor_names.begin(),
                                               def_.tensor_names.begin() + input_count());
    const int index = static_cast<int>(std::find(inputs.begin(), inputs.end(), alias) - inputs.begin());
    if (index == std::ssize(inputs))
      refuse("the alias {} is not an input{}", quote(alias), suggest(alias, inputs));
    const TensorDef& input = def_.tensors[index];
    if (input.constant)
      refuse("the alias {} is declared constant, so it cannot be overwritten", quote(alias));
    if (input.dtype != dtype || def_.shape_of(index) != extents) {
      refuse("it is {} {}, but its alias {} is {} {}", dtype_name(dtype), show(extents), quote(alias),
             dtype_name(input.dtype), show(def_.shape_of(index)));
    }
    for (std::size_t other = 0; other < def_.tensors.size(); ++other) {
      if (def_.tensors[other].alias != index) continue;
      refuse("the output {} already overwrites {}", quote(def_.tensor_names[other]), quote(alias));
    }
    return index;
  }

  void check_stored_dtype(ValueId value, DType dtype) const {
    const std::optional<DType> quantized = quantized_dtype(def_, value);
    if (!quantized && is_integral(dtype)) {
      if (def_.values[value].is_integer) return;
      refuse("the dtype is {}, but {} is neither an integer nor the result of a comparison",
             dtype_name(dtype), describe(value));
    }
    if (!quantized) return check_dtype("the dtype", dtype, readable_dtypes);
    if (dtype != *quantized)
      refuse("the dtype is {}, but quantize gives {}", dtype_name(dtype), dtype_name(*quantized));
  }

  void check_written_strides(ValueId value, const Layout& layout, int asked_align) const {
    if (has_packed_strides(def_, value, true)) {
      const std::string fault = packed_stride_fault(layout, asked_align == 0 ? useful_align : asked_align);
      if (!fault.empty()) refuse("{}", fault);
    }
    if (const int axis = layout.overlapping_axis(); axis >= 0) {
      refuse("with the shape {} and strides {}, elements overlap along axis {}", show(layout.shape),
             show(layout.strides), axis);
    }
  }

  // A row of a log-sum-exp is as long as the sequence, and a row of scales has any number of blocks.
  bool has_any_pitch(const TensorDef& output) const {
    return is_result<AttentionOp>(def_, output.value, AttentionOp::lse) ||
           is_result<MergeOp>(def_, output.value, AttentionOp::lse) ||
           is_result<AttentionBackwardOp>(def_, output.value, AttentionBackwardOp::dbias) ||
           (is_result<QuantizeOp>(def_, output.value, QuantizeOp::scales) && has_free_pitch(output));
  }

  // Nothing refers to an output by its position, so an input may go in front of them.
  void add(TensorDef tensor, bool declares_align) {
    const std::ptrdiff_t position = tensor.is_output ? std::ssize(def_.tensors) : input_count();
    def_.tensors.insert(def_.tensors.begin() + position, std::move(tensor));
    def_.tensor_names.emplace(def_.tensor_names.begin() + position, name_);
    def_.declares_align.insert(def_.declares_align.begin() + position, declares_align);
    kept_symbols_ = def_.symbols.size();
  }

 private:
  SymbolReader symbol_reader() {
    return [this](const std::string& symbol, std::size_t /*position*/) { return read_symbol(symbol); };
  }

  Expr read_symbol(const std::string& symbol) {
    std::vector<std::string>& symbols = def_.symbols;
    const auto index = std::find(symbols.begin(), symbols.end(), symbol) - symbols.begin();
    if (index == std::ssize(symbols)) {
      check_name(symbol);
      if (!is_identifier(symbol)) {
        refuse(
            "{} is not a size: write a number without quotes, or a symbol of ASCII letters, digits and _ "
            "that starts with no digit",
            quote(symbol));
      }
      if (index == max_symbols) refuse("a graph has at most {} symbols", max_symbols);
      symbols.push_back(symbol);
    }
    return Expr::variable(static_cast<int>(index));
  }

  GraphDef& def_;
  std::string name_;
  std::size_t kept_symbols_;
};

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

Value Graph::input(std::string_view name, DType dtype, List<Size> shape, List<Size> stride,
                   const InputOptions& options) {
  Declaration rules(*def_, "input", name);
  const Shape extents = rules.read_shape(shape);
  const std::vector<Expr> strides = rules.read_strides(stride, extents);
  const Layout layout{extents, strides, dtype};
  rules.check_span(layout);
  rules.check_packing(layout);
  const int align = rules.read_align(options.align, layout);

  const ValueId value =
      rules.add_value({.shape = extents, .input = rules.input_count(), .is_integer = is_integral(dtype)});
  rules.add({value, false, dtype, strides, align, options.constant}, options.align != 0);
  return GraphAccess::value(*def_, value);
}

void Graph::output(std::string_view name, Value value, DType dtype, const OutputOptions& options) {
  Declaration rules(*def_, "output", name);
  const ValueId id = rules.operand(value);
  check_reads_no_score(rules, id);
  rules.check_stored_dtype(id, dtype);
  const Shape& extents = rules.shape(id);
  std::vector<Expr> strides = rules.read_strides(options.stride, extents);

  const int alias = options.alias.empty() ? -1 : rules.read_alias(options.alias, extents, dtype);
  if (alias >= 0) {
    const std::vector<Expr>& shared = def_->tensors[alias].strides;
    if (!options.stride.empty() && strides != shared) {
      rules.refuse("its strides are {}, but those of its alias {} are {}", rules.show(strides),
                   quote(options.alias), rules.show(shared));
    }
    strides = shared;
  }
  const Layout layout{extents, strides, dtype};
  rules.check_span(layout);
  rules.check_written_strides(id, layout, options.align);

  TensorDef tensor{id, true, dtype, strides, rules.read_align(options.align, layout), false, alias};
  if (options.align == 0 && alias >= 0) tensor.align = def_->tensors[alias].align;
  if (options.align == 0 && rules.has_any_pitch(tensor)) tensor.align = least_align(dtype);
  rules.add(std::move(tensor), options.align != 0);
}

}  // namespace kiln
