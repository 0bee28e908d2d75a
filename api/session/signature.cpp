// Solves a graph's symbols from tensors, and explains those that do not fit.
#include "api/session/signature.h"

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// Otherwise no offset is ever multiplied by this stride, and frameworks leave anything in it.
bool stride_matters(const TensorView& view, int axis) {
  const auto last = view.shape.begin() + view.rank;
  return view.shape[axis] > 1 && std::find(view.shape.begin(), last, 0) == last;
}

}  // namespace

Signature::Signature(const GraphDef& graph) : graph_(graph), rules_(graph) {
  std::vector<bool> is_extent(graph.symbols.size());
  for (int tensor = 0; tensor < std::ssize(graph.tensors); ++tensor) {
    misaligned_.push_back(graph.tensors[tensor].align - 1);
    types_.push_back({graph.tensors[tensor].dtype, static_cast<int>(graph.shape_of(tensor).size())});
    for (int axis = 0; axis < types_.back().rank; ++axis) {
      axes_.push_back({tensor, axis, Formula(graph.shape_of(tensor)[axis]),
                       Formula(graph.tensors[tensor].strides[axis])});
      const auto extent = graph.shape_of(tensor)[axis].as_variable();
      if (extent && !is_extent[*extent]) extent_sources_.push_back({*extent, tensor, axis});
      if (extent) is_extent[*extent] = true;
      if (const auto stride = graph.tensors[tensor].strides[axis].as_variable()) {
        stride_sources_.insert(stride_sources_.begin(), {*stride, tensor, axis});
      }
    }
  }
  std::erase_if(stride_sources_, [&](const Source& source) { return is_extent[source.symbol]; });
}

void Signature::refuse_count(std::size_t count) const {
  fail(ErrorCode::invalid_argument, "{} takes {} tensors ({}), but was given {}", graph_.name,
       graph_.tensors.size(), join(graph_.tensor_names), count);
}

Signature::Views Signature::arrange(List<TensorView> tensors, ViewArray& storage) const {
  if (tensors.size() != graph_.tensors.size()) refuse_count(tensors.size());
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) storage[tensor] = &tensors[tensor];
  return {storage.data(), tensors.size()};
}

Signature::Views Signature::arrange(List<NamedView> tensors, ViewArray& storage) const {
  const std::vector<std::string>& names = graph_.tensor_names;
  std::fill_n(storage.begin(), names.size(), nullptr);
  for (const auto& [name, view] : tensors) {
    const std::size_t tensor = std::find(names.begin(), names.end(), name) - names.begin();
    if (tensor == names.size()) {
      fail(ErrorCode::invalid_argument, "{}: {} is not one of its tensors{}", graph_.name, quote(name),
           suggest(name, {names.begin(), names.end()}));
    }
    if (storage[tensor] != nullptr)
      fail(ErrorCode::invalid_argument, "{}: {} is given twice", graph_.name, name);
    storage[tensor] = &view;
  }
  if (tensors.size() != names.size()) {
    fail(ErrorCode::invalid_argument, "{}: the tensor {} is missing", graph_.name,
         names[std::find(storage.begin(), storage.end(), nullptr) - storage.begin()]);
  }
  return {storage.data(), names.size()};
}

void Signature::refuse_type(int tensor, const TensorView& view) const {
  const TensorDef& declared = graph_.tensors[tensor];
  if (view.dtype != declared.dtype) {
    fail(ErrorCode::invalid_argument,
         "{}: the dtype is {}, but the graph declares {}; convert the tensor, or declare its dtype",
         graph_.tensor_names[tensor], dtype_name(view.dtype), dtype_name(declared.dtype));
  }
  fail(ErrorCode::invalid_argument, "{}: the rank is {}, but the graph declares the shape [{}]",
       graph_.tensor_names[tensor], view.rank,
       join(graph_.shape_of(tensor), ", ", [&](const Expr& size) { return size.to_string(graph_.symbols); }));
}

// "4096", or "m = 128".
std::string Signature::spell(const Expr& size, Values symbols) const {
  const std::string declared = size.to_string(graph_.symbols);
  return size.as_constant() ? declared : fmt::format("{} = {}", declared, size.evaluate(symbols));
}

void Signature::check_layout(int tensor, const TensorView& view, Values symbols) const {
  const Shape& shape = graph_.shape_of(tensor);
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] != shape[axis].evaluate(symbols)) {
      fail(ErrorCode::invalid_argument, "{}: the shape is [{}], but the graph declares [{}]",
           graph_.tensor_names[tensor], join(std::span(view.shape).first(view.rank)),
           join(shape, ", ", [&](const Expr& size) { return spell(size, symbols); }));
    }
  }
  const std::vector<Expr>& strides = graph_.tensors[tensor].strides;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.stride[axis] != strides[axis].evaluate(symbols) && stride_matters(view, axis)) {
      fail(ErrorCode::invalid_argument,
           "{}: {} is {} element{}, but the graph declares {}; copy the tensor into that layout, or declare "
           "its strides, [{}]",
           graph_.tensor_names[tensor], stride_name(axis, view.rank), view.stride[axis],
           view.stride[axis] == 1 ? "" : "s", spell(strides[axis], symbols),
           join(std::span(view.stride).first(view.rank)));
    }
  }
}

SymbolValues Signature::solve(Views views) const {
  for (int tensor = 0; tensor < std::ssize(views); ++tensor) {
    const TensorView& view = *views[tensor];
    if (view.dtype != types_[tensor].dtype || view.rank != types_[tensor].rank) refuse_type(tensor, view);
  }
  SymbolValues symbols(graph_.symbols.size());
  const auto set = [&](int symbol, std::int64_t value) {
    rules_.check_range(symbol, value);
    symbols[symbol] = value;
  };
  for (const auto& [symbol, tensor, axis] : extent_sources_) set(symbol, views[tensor]->shape[axis]);
  for (const auto& [symbol, tensor, axis] : stride_sources_) {
    if (stride_matters(*views[tensor], axis)) set(symbol, views[tensor]->stride[axis]);
  }
  for (const auto& [tensor, axis, extent, stride] : axes_) {
    const TensorView& view = *views[tensor];
    if (view.shape[axis] != extent(symbols) || view.stride[axis] != stride(symbols)) [[unlikely]] {
      check_layout(tensor, view, symbols);
    }
  }
  rules_.check_layouts(symbols);
  return symbols;
}

void Signature::check_odd_address(int tensor, std::uintptr_t address, Values symbols) const {
  if (rules_.is_empty(tensor, symbols)) return;
  const std::string& name = graph_.tensor_names[tensor];
  if (address == 0) fail(ErrorCode::invalid_argument, "{}: the address is null, but it has elements", name);
  fail(ErrorCode::invalid_argument,
       "{}: the address {:#x} is not a multiple of the {} bytes that the graph declares; copy the tensor, or "
       "declare \"align\": {}",
       name, address, graph_.tensors[tensor].align, address & -address);
}

void Signature::check_aliases(std::span<const void* const> addresses, Values symbols) const {
  const std::vector<std::string>& names = graph_.tensor_names;
  for (int output = std::ssize(addresses) - 1; output >= 0 && graph_.tensors[output].is_output; --output) {
    for (int other = 0; other < output; ++other) {
      const bool aliased = other == graph_.tensors[output].alias;
      if ((addresses[other] == addresses[output]) == aliased) continue;
      if (rules_.is_empty(output, symbols) || rules_.is_empty(other, symbols)) continue;
      if (aliased) {
        fail(ErrorCode::invalid_argument,
             "{0}: the graph declares that it overwrites {1}, so pass {1} for both", names[output],
             names[other]);
      }
      fail(
          ErrorCode::invalid_argument,
          "{}: it has the address of {}; give it memory of its own, or declare an \"alias\" to work in place",
          names[output], names[other]);
    }
  }
}

}  // namespace kiln
