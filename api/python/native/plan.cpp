// kiln.Plan and kiln.Launch.
#include "api/python/native/bindings.h"
#include "api/python/native/dlpack.h"
#include "jit/graph/graph_def.h"
#include "jit/graph/layout.h"
#include "jit/support/fail.h"

namespace kiln::python {
namespace {

TensorView view_as_declared(const GraphDef& graph, int index, const DLTensor& tensor) {
  const TensorDef& declared = graph.tensors[index];
  const std::string& name = graph.tensor_names[index];
  if (declared.dtype != DType::e2m1 && declared.dtype != DType::e8m0) return to_view(tensor, name);
  return to_narrow_view(tensor, name, declared.dtype,
                        Layout{graph.shape_of(index), declared.strides, declared.dtype}.unit_axis());
}

// From a sequence in binding order, or a dict by name.
std::vector<TensorView> borrow_all(const Plan& plan, nb::handle tensors, Borrower& borrower) {
  const GraphDef& graph = GraphAccess::def(plan.graph());
  const std::vector<std::string>& names = graph.tensor_names;
  const bool by_name = nb::isinstance<nb::dict>(tensors);
  if (!by_name && !nb::isinstance<nb::list>(tensors) && !nb::isinstance<nb::tuple>(tensors))
    throw nb::type_error("tensors: expected a list, a tuple or a dict");
  if (nb::len(tensors) != names.size())
    fail(ErrorCode::invalid_argument, "tensors: got {}, but the graph has {}: {}", nb::len(tensors),
         names.size(), join(names));

  std::vector<TensorView> views;
  views.reserve(names.size());
  for (const std::string& name : names) {
    const nb::object key = by_name ? nb::cast(name) : nb::cast(views.size());
    if (by_name && !nb::borrow<nb::dict>(tensors).contains(key))
      fail(ErrorCode::invalid_argument, "tensors: \"{}\" is missing", name);
    views.push_back(
        view_as_declared(graph, static_cast<int>(views.size()), borrower.borrow(tensors[key], name)));
  }
  return views;
}

void execute(const Plan& plan, nb::handle tensors, std::optional<std::uintptr_t> stream,
             nb::handle workspace) {
  Borrower borrower(stream ? std::optional(reinterpret_cast<Stream>(*stream)) : std::nullopt);
  const std::vector<TensorView> views = borrow_all(plan, tensors, borrower);
  const Workspace memory = borrower.workspace(workspace);
  const nb::gil_scoped_release unlocked;
  plan.execute(views, borrower.stream(), memory);
}

std::size_t workspace_bytes_for(const Plan& plan, nb::handle tensors) {
  Borrower borrower(std::nullopt);
  const std::vector<TensorView> views = borrow_all(plan, tensors, borrower);
  const nb::gil_scoped_release unlocked;
  return plan.workspace_bytes_for(views);
}

// The GIL stays held, which keeps a Launch to one thread at a time.
void run(Launch& launch, const std::vector<std::uintptr_t>& addresses, std::uintptr_t stream,
         std::uintptr_t workspace, std::size_t workspace_bytes) {
  std::vector<const void*> pointers;
  pointers.reserve(addresses.size());
  for (const std::uintptr_t address : addresses) pointers.push_back(reinterpret_cast<const void*>(address));
  launch.run(pointers, reinterpret_cast<Stream>(stream),
             {reinterpret_cast<void*>(workspace), workspace_bytes});
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Launch>(module, "Launch")
      .def("run", run, "addresses"_a, "stream"_a = 0, "workspace"_a = 0, "workspace_bytes"_a = 0)
      .def(
          "resize", [](Launch& launch, const DimMap& dims) { launch.resize(to_dims(dims)); }, "dims"_a)
      .def_prop_ro("workspace_bytes", &Launch::workspace_bytes)
      .def_prop_ro("name", &Launch::name);

  nb::class_<Plan>(module, "Plan")
      .def("execute", execute, "tensors"_a, "stream"_a = nb::none(), "workspace"_a = nb::none())
      .def(
          "prepare",
          [](const Plan& plan, const DimMap& dims, std::optional<int> device) {
            return plan.prepare(to_dims(dims), device.value_or(current_device));
          },
          "dims"_a = nb::dict(), "device"_a = nb::none(), WithoutGil())
      .def(
          "workspace_bytes",
          [](const Plan& plan, const DimMap& dims) { return plan.workspace_bytes(to_dims(dims)); },
          "dims"_a = nb::dict(), WithoutGil())
      .def("workspace_bytes_for", workspace_bytes_for, "tensors"_a)
      .def(
          "max_workspace_bytes",
          [](const Plan& plan, const DimMap& dims) { return plan.max_workspace_bytes(to_dims(dims)); },
          "dims"_a, WithoutGil())
      .def_prop_ro("graph", [](const Plan& plan) { return plan.graph(); });
}

}  // namespace kiln::python
