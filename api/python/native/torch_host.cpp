// What the PyTorch ops need of PyTorch.
#include "api/python/native/torch_host.h"

#include <algorithm>
#include <utility>

#include "api/python/native/bindings.h"
#include "api/session/session.h"

namespace kiln::python {
namespace {

bool is_true(nb::handle answer) { return answer.is(Py_True); }

bool is_empty(const TensorView& view) {
  const auto end = view.shape.begin() + view.rank;
  return std::find(view.shape.begin(), end, 0) != end;
}

// PyTorch's strides are never negative, so a tensor starts at its address.
const char* end_of(const TensorView& view) {
  std::int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) last += (view.shape[axis] - 1) * view.stride[axis];
  return static_cast<const char*>(view.data) + (last + 1) * dtype_bits(view.dtype) / 8;
}

// True if each axis steps over all that the axes of lesser stride reach.
bool has_distinct_elements(const TensorView& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    std::int64_t reach = 0;
    for (int inner = 0; inner < view.rank; ++inner) {
      if (inner != axis && view.stride[inner] <= view.stride[axis])
        reach += (view.shape[inner] - 1) * view.stride[inner];
    }
    if (view.shape[axis] > 1 && view.stride[axis] <= reach) return false;
  }
  return true;
}

}  // namespace

bool can_fill(const TensorView& out, List<TensorView> inputs) {
  if (is_empty(out)) return true;
  const char* end = end_of(out);
  const auto overlaps = [&](const TensorView& input) {
    return !is_empty(input) && input.data < end && out.data < end_of(input);
  };
  return has_distinct_elements(out) && std::none_of(inputs.begin(), inputs.end(), overlaps);
}

bool flatten(TensorView& view, int rank) {
  const int joined = view.rank - rank + 1;
  std::int64_t rows = 1;
  std::int64_t stride = 0;
  for (int axis = joined - 1; axis >= 0; --axis) {
    if (rows == 1) stride = view.stride[axis];
    if (view.shape[axis] > 1 && view.stride[axis] != rows * stride && !is_empty(view)) return false;
    rows *= view.shape[axis];
  }
  const TensorView whole = view;
  view.shape = {rows};
  view.stride = {stride};
  view.rank = rank;
  std::copy_n(whole.shape.begin() + joined, rank - 1, view.shape.begin() + 1);
  std::copy_n(whole.stride.begin() + joined, rank - 1, view.stride.begin() + 1);
  return true;
}

TensorView Flattener::view(nb::handle tensor, std::string_view name, int rank) {
  std::optional<TensorView> direct = host_.try_view(tensor);
  if (direct && (direct->rank == rank || flatten(*direct, rank))) return *direct;
  // PyTorch also takes more axes than a view has.
  const nb::object joined = tensor.attr("unsqueeze")(0).attr("flatten")(0, -rank);
  return host_.view(copies_.emplace_back(joined), name);
}

TorchHost::TorchHost() {
  const nb::module_ torch = nb::module_::import_("torch");
  tensor_type_ = torch.attr("Tensor");
  exchange_ = ExchangeTable::of(tensor_type_);
  if (exchange_ == nullptr) throw nb::import_error("kiln.torch needs PyTorch 2.10 or later");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  byte_type_ = torch.attr("uint8");
  is_grad_enabled_ = torch.attr("is_grad_enabled");
  is_neg_ = tensor_type_.attr("is_neg");
  new_empty_ = tensor_type_.attr("new_empty");
  requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  forward_ad_ = nb::module_::import_("torch.autograd.forward_ad");
  dual_level_ = nb::steal(PyUnicode_InternFromString("_current_level"));

  const nb::object core = torch.attr("_C");
  dispatch_modes_ = core.attr("_len_torch_dispatch_stack");
  is_tracing_ = core.attr("_is_tracing");
  is_autocasting_ = core.attr("_is_any_autocast_enabled");
  increment_version_ = core.attr("_increment_version");
}

const Session& TorchHost::session() {
  if (!session_) session_.emplace();
  return *session_;
}

void TorchHost::set_session(const Session& session) {
  session_ = session;
  device_sessions_.clear();
  plans_.clear();
}

Session TorchHost::warming_session(const std::string& gpu) {
  SessionOptions options = SessionAccess::state(session()).opened_with;
  options.cache_dir = SessionAccess::store(session()).folder();
  options.compile = true;
  if (!gpu.empty()) options.gpu = gpu;
  return Session(options);
}

void TorchHost::set_constraints(int max_sms, bool batch_invariant) {
  Graph checked;
  checked.set_constraints({max_sms, batch_invariant});
  constraints_ = checked.constraints();
  plans_.clear();
}

void TorchHost::start_recording() { recorded_.emplace(); }

std::vector<Graph> TorchHost::stop_recording() {
  std::vector<Graph> graphs;
  for (auto& [op, graph] : recorded_.value()) graphs.push_back(std::move(graph));
  recorded_.reset();
  return graphs;
}

bool TorchHost::is_plain(List<nb::handle> tensors) const {
  if (nb::cast<int>(dispatch_modes_()) != 0 || is_true(is_tracing_())) return false;
  if (nb::cast<int>(nb::getattr(forward_ad_, dual_level_)) >= 0) return false;
  return std::all_of(tensors.begin(), tensors.end(), [&](nb::handle tensor) {
    if (tensor.is_none()) return true;
    return (tensor.type().is(tensor_type_) || tensor.type().is(parameter_type_)) && !is_true(is_neg_(tensor));
  });
}

bool TorchHost::is_autocasting() const { return is_true(is_autocasting_()); }

bool TorchHost::needs_gradient(List<nb::handle> tensors) const {
  return is_true(is_grad_enabled_()) && std::any_of(tensors.begin(), tensors.end(), [&](nb::handle tensor) {
           return !tensor.is_none() && is_true(nb::getattr(tensor, requires_grad_));
         });
}

bool TorchHost::is_recorded(nb::handle tensor) const { return recorded_ && is_true(tensor.attr("is_meta")); }

// As if its storage were on a GPU, aligned as PyTorch's allocator has it, and far from any other storage.
DLTensor TorchHost::describe_meta(nb::handle tensor) const {
  DLTensor described = describe(new_empty_(tensor, 0, nb::arg("device") = "cpu"));
  const auto storage = nb::cast<std::uintptr_t>(tensor.attr("untyped_storage")().attr("_cdata"));
  const auto offset = nb::cast<std::uintptr_t>(tensor.attr("storage_offset")() * tensor.attr("itemsize"));
  meta_shape_ = nb::cast<std::vector<std::int64_t>>(tensor.attr("shape"));
  meta_strides_ = nb::cast<std::vector<std::int64_t>>(tensor.attr("stride")());
  described.data = reinterpret_cast<void*>(((storage & UINT32_MAX) << 30) + offset);
  described.device = {nb::device::cuda::value, 0};
  described.ndim = static_cast<std::int32_t>(meta_shape_.size());
  described.shape = meta_shape_.data();
  described.strides = meta_strides_.data();
  return described;
}

std::optional<DLTensor> TorchHost::try_describe(nb::handle tensor) const {
  if (is_recorded(tensor)) return describe_meta(tensor);
  DLTensor described;
  // The wrappers of torch.func have no memory: some say so, and others give a null address.
  if (exchange_->describe(tensor.ptr(), &described) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  return described.data != nullptr ? std::optional(described) : std::nullopt;
}

DLTensor TorchHost::describe(nb::handle tensor) const {
  if (is_recorded(tensor)) return describe_meta(tensor);
  DLTensor described;
  if (exchange_->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
  return described;
}

std::optional<TensorView> TorchHost::try_view(nb::handle tensor) const {
  const std::optional<DLTensor> described = try_describe(tensor);
  return described ? python::try_view(*described) : std::nullopt;
}

TensorView TorchHost::view(nb::handle tensor, std::string_view name) const {
  return to_view(describe(tensor), name);
}

TensorView TorchHost::narrow_view(nb::handle tensor, std::string_view name, DType dtype) const {
  const DLTensor described = describe(tensor);
  return to_narrow_view(described, name, dtype, described.ndim - 1);
}

nb::object TorchHost::new_empty(nb::handle like, List<std::int64_t> shape) const {
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return new_empty_(like, extents);
}

void TorchHost::mark_written(nb::handle tensor) const { increment_version_(nb::make_tuple(tensor)); }

Graph TorchHost::graph_of(const StandardOp& op, nb::handle build) const {
  const auto make = [&]<class Op>(const Op& each) {
    if constexpr (std::is_same_v<Op, Formula>) {
      return nb::cast<Graph>(build(each.forms));
    } else {
      return each.graph();
    }
  };
  Graph graph = std::visit(make, op);
  graph.set_constraints(constraints_);
  return graph;
}

Plan TorchHost::plan_for(const StandardOp& op, int device, nb::handle build) {
  const std::map<StandardOp, Plan>& plans = plans_[device];
  // An op with a NaN in it is ordered like its neighbour, but equals nothing, and its graph is refused.
  if (const auto found = plans.find(op); found != plans.end() && found->first == op) return found->second;
  // Other threads may run while Python builds it.
  const Graph graph = graph_of(op, build);
  if (!device_sessions_.contains(device)) device_sessions_.emplace(device, session().for_device(device));
  return plans_[device].emplace(op, device_sessions_.at(device).plan(graph)).first->second;
}

void TorchHost::launch(const StandardOp& op, List<TensorView> views, nb::handle like, nb::handle build) {
  if (is_recorded(like)) {
    if (!recorded_->contains(op)) recorded_->emplace(op, graph_of(op, build));
    return;
  }
  const Plan plan = plan_for(op, views[0].device, build);
  const Stream stream = exchange_->stream_on(views[0].device);
  std::size_t bytes = 0;
  {
    const nb::gil_scoped_release unlocked;
    bytes = plan.workspace_bytes_for(views);
    if (bytes == 0) return plan.execute(views, stream);
  }
  // The allocator hands freed memory only to later work on the same stream, so it can go back at once.
  const nb::object memory = new_empty_(like, bytes, nb::arg("dtype") = byte_type_);
  const Workspace workspace = Borrower(stream).workspace(memory);
  const nb::gil_scoped_release unlocked;
  plan.execute(views, stream, workspace);
}

}  // namespace kiln::python
