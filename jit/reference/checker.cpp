// A graph's tensors at concrete sizes between guard bytes, and the check of what a run left in them.
#include "jit/reference/checker.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "jit/graph/layout.h"
#include "jit/graph/ops/rules.h"
#include "jit/launch/symbols.h"
#include "jit/launch/variant.h"
#include "jit/reference/evaluate.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln::reference {
namespace {

std::vector<std::int64_t> bind_symbols(const GraphDef& graph, List<Dim> dims) {
  const SymbolRules rules(graph);
  const SymbolValues symbols = rules.read(dims);
  const Values values = symbols;
  rules.check_layouts(values);
  for (const ValueDef& value : graph.values) {
    if (fits_memory(value.shape, values)) continue;
    fail(ErrorCode::invalid_argument, "{}: the shape [{}] is over the limit of 2^48 bytes", graph.name,
         join(value.shape, ", ", [&](const Expr& extent) { return extent.evaluate(values); }));
  }
  return {values.begin(), values.end()};
}

// Checks that run on the processor, and are read together.
class Inspection {
 public:
  using Describe = std::function<std::string(const Finding&)>;

  Inspection(Processor& processor, std::size_t most_checks)
      : processor_(processor), findings_(most_checks), memory_(processor.copy_of<Finding>(findings_)) {}

  // Where the next check reports. `describe` is called if it is the first to find a fault.
  Finding* add(Describe describe) {
    describers_.push_back(std::move(describe));
    return reinterpret_cast<Finding*>(memory_.get()) + (describers_.size() - 1);
  }

  // All in the buffer but the guards and gaps must have been poisoned again.
  void find_stray_write(const Guarded& buffer, const std::string& name) {
    Finding* finding = add([&buffer, name](const Finding& found) {
      return fmt::format("{}: a byte outside its elements was written, {} bytes from its start", name,
                         buffer.distance(found));
    });
    buffer.find_write(processor_, finding);
  }

  Verdict conclude() {
    processor_.download(findings_.data(), memory_.get(), findings_.size() * sizeof(Finding));
    Verdict verdict{.passed = true};
    for (std::size_t i = 0; i < describers_.size(); ++i) {
      verdict.worst = std::max(verdict.worst, std::bit_cast<double>(findings_[i].worst));
      if (findings_[i].first_fault == Finding::none || !verdict.passed) continue;
      verdict.passed = false;
      verdict.message = describers_[i](findings_[i]);
    }
    return verdict;
  }

 private:
  Processor& processor_;
  std::vector<Finding> findings_;
  Memory memory_;
  std::vector<Describe> describers_;
};

Bounded element(Processor& processor, const Array& array, i64 index) {
  const i64 sharing = larger(8 / array.format.bits, 1), place = array.offset(index);
  Array in_one_byte = dense_layout(array.format, {sharing});
  in_one_byte.data = array.data + array.format.bytes_for(place - place % sharing);
  return read(processor, in_one_byte)[place % sharing];
}

}  // namespace

TensorSet::TensorSet(Processor& processor, Graph graph, List<Dim> dims, const TrialOptions& options)
    : processor_(processor),
      graph_(std::move(graph)),
      symbols_(bind_symbols(def(), dims)),
      inputs_(make_inputs({processor, def(), symbols_}, options)),
      p_in_f16_(options.p_in_f16) {
  for (int tensor = 0; tensor < std::ssize(def().tensors); ++tensor) place(tensor);
  reset();
  // Where elements of an input share an address, the one that landed there stands for them all.
  for (int i = 0; i < input_count(); ++i)
    processor.run(Copy{arrays_[i], inputs_.tensors[i]}, arrays_[i].count());
}

void TensorSet::place(int tensor) {
  const TensorDef& declared = def().tensors[tensor];
  buffers_.push_back(declared.alias == -1 ? Guarded(processor_, span_bytes(tensor), alignment(tensor))
                                          : buffers_[declared.alias]);

  Array array = dense_layout(format_of(declared.dtype), instance().shape(declared.value));
  const Extents strides = instance().extents(declared.strides);
  std::copy(strides.begin(), strides.end(), array.stride);
  array.data = buffers_.back().data();
  arrays_.push_back(array);
}

const Array& TensorSet::array(std::string_view name) const {
  const std::vector<std::string>& names = def().tensor_names;
  return arrays_[parse_choice(name, "a tensor", {names.begin(), names.end()})];
}

std::int64_t TensorSet::span_bytes(int tensor) const {
  const TensorDef& declared = def().tensors[tensor];
  return Layout{def().shape_of(tensor), declared.strides, declared.dtype}.span_bytes(symbols_);
}

int TensorSet::alignment(int tensor) const {
  int align = def().tensors[tensor].align;
  for (const TensorDef& other : def().tensors) {
    if (other.alias == tensor) align = std::max(align, other.align);
  }
  return align;
}

std::int64_t TensorSet::touched_bytes() const {
  std::int64_t bytes = -inputs_.unused_bytes;
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    if (def().tensors[i].alias != -1) continue;
    bytes += std::min<std::int64_t>(arrays_[i].dense_bytes(), span_bytes(i));
  }
  return bytes;
}

u8* TensorSet::workspace(std::int64_t bytes) {
  const auto [entry, is_new] = workspaces_.try_emplace(bytes, processor_, bytes, workspace_alignment);
  if (is_new) entry->second.poison(processor_);
  return entry->second.data();
}

void TensorSet::reset() {
  for (const auto& [bytes, buffer] : workspaces_) buffer.poison(processor_);
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    if (def().tensors[i].alias == -1) buffers_[i].poison(processor_);
    if (i < input_count()) processor_.run(Copy{inputs_.tensors[i], arrays_[i]}, arrays_[i].count());
  }
}

std::vector<Tensor> TensorSet::save_outputs() {
  std::vector<Tensor> saved;
  for (const Array& output : std::span(arrays_).subspan(input_count())) {
    saved.push_back(allocate(processor_, output.format, extents_of(output)));
    processor_.run(Copy{output, saved.back()}, output.count());
  }
  return saved;
}

bool TensorSet::outputs_are_near(const std::vector<Tensor>& saved) {
  for (std::size_t i = 0; i < saved.size(); ++i) {
    Spread spread;
    const Memory memory = processor_.copy_of<Spread>({&spread, 1});
    processor_.run(Differ{arrays_[input_count() + i], saved[i], reinterpret_cast<Spread*>(memory.get())},
                   saved[i].count());
    processor_.download(&spread, memory.get(), sizeof spread);
    // Four steps of bf16, which attention rounds P to, or one of a coarser format.
    const Format& format = saved[i].format;
    const double part = std::max(1.0 / 32, format.kind == Format::floating ? 2 * format.roundoff() : 0);
    if (!(std::bit_cast<double>(spread.gap) <= part * std::bit_cast<double>(spread.magnitude))) return false;
  }
  return true;
}

const std::vector<Tensor>& TensorSet::expected() {
  if (expected_.empty()) expected_ = evaluate(instance(), p_in_f16_);
  return expected_;
}

std::string TensorSet::describe_element(int tensor, i64 index, const Array& wanted) const {
  const Array& stored = arrays_[tensor];
  Extents place = extents_of(stored);
  i64 rest = index;
  for (int axis = stored.rank - 1; axis >= 0; --axis) {
    place[axis] = rest % stored.shape[axis];
    rest /= stored.shape[axis];
  }
  const std::string start = fmt::format("{}[{}] is {:.9g}", def().tensor_names[tensor], join(place),
                                        element(processor_, stored, index).value);
  const Bounded right = element(processor_, wanted, index);
  if (tensor < input_count()) return fmt::format("{}, but it is an input and was {:.9g}", start, right.value);
  return fmt::format("{}, but should be {:.9g}, within {:.3g} before rounding", start, right.value,
                     right.error);
}

Verdict TensorSet::verify() {
  const std::vector<Tensor>& outputs = expected();
  Inspection inspection(processor_, 2 * arrays_.size() + workspaces_.size());
  std::vector<int> checked;
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    const auto overwrites = [&](const TensorDef& tensor) { return tensor.alias == i; };
    if (std::none_of(def().tensors.begin(), def().tensors.end(), overwrites)) checked.push_back(i);
  }

  i64 largest = 0;
  for (const int i : checked) {
    const Array& wanted = i < input_count() ? inputs_.tensors[i] : outputs[i - input_count()];
    Finding* finding = inspection.add([this, i, &wanted](const Finding& found) {
      return describe_element(i, static_cast<i64>(found.first_fault), wanted);
    });
    processor_.run(Compare{arrays_[i], wanted, finding}, wanted.count());
    largest = std::max(largest, arrays_[i].dense_bytes());
  }

  // With a tensor's elements set aside, its buffer holds nothing but poison, whatever its strides are.
  const Memory aside = processor_.allocate(largest + sizeof(u64));
  processor_.fill(aside.get(), poison_byte, sizeof(u64));
  for (const int i : checked) {
    const Array& array = arrays_[i];
    Array saved = dense_layout(array.format, extents_of(array));
    saved.data = aside.get() + sizeof(u64);
    processor_.run(Copy{array, saved}, array.count());
    processor_.run(Copy{broadcast({aside.get(), array.format, 0}, extents_of(array)), array}, array.count());
    inspection.find_stray_write(buffers_[i], def().tensor_names[i]);
    processor_.run(Copy{saved, array}, array.count());
  }
  for (const auto& [bytes, buffer] : workspaces_) {
    processor_.fill(buffer.data(), poison_byte, bytes);
    inspection.find_stray_write(buffer, "the workspace");
  }
  return inspection.conclude();
}

}  // namespace kiln::reference
