// What the PyTorch ops need of PyTorch, reached through DLPack and a few Python calls: Kiln never links it.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "api/ops/attention.h"
#include "api/ops/linear.h"
#include "api/python/native/dlpack.h"
#include "kiln/session.h"

namespace kiln::python {

// A graph that Python describes. The key says all of it but its tensors' forms, which are empty for absent
// ones.
struct Formula {
  std::string key;
  std::vector<std::optional<ops::Form>> forms;

  auto operator<=>(const Formula&) const = default;
};

using StandardOp =
    std::variant<ops::Linear, ops::WeightGradient, ops::Attention, ops::AttentionBackward,
                 ops::MergeAttention, ops::ScaledLinear, ops::GroupedGradient, ops::Quantize, Formula>;

// The GIL guards its state.
class TorchHost {
 public:
  TorchHost();

  // Opened on first use, so that a program may still set the environment after its imports.
  const Session& session();
  void set_session(const Session& session);
  // One that may compile, on the same cache. An empty `gpu` is the session's own.
  Session warming_session(const std::string& gpu);
  void set_constraints(int max_sms, bool batch_invariant);

  // In between, meta tensors count as having memory, and a launch on them only notes its op.
  void start_recording();
  // The graph of each op that was noted.
  std::vector<Graph> stop_recording();

  // Whether a launch on these tensors and Nones may skip the dispatcher: nothing traces or transforms it, and
  // each tensor's memory holds its values.
  bool is_plain(List<nb::handle> tensors) const;
  // Whether neither autocast nor autograd has a part in a call on them.
  bool is_unobserved(List<nb::handle> tensors) const { return !is_autocasting() && !needs_gradient(tensors); }
  bool is_autocasting() const;
  bool needs_gradient(List<nb::handle> tensors) const;

  bool is_tensor(nb::handle object) const { return nb::isinstance(object, tensor_type_); }
  bool has_memory(nb::handle tensor) const { return try_describe(tensor).has_value(); }
  // Empty for a tensor that view() refuses.
  std::optional<TensorView> try_view(nb::handle tensor) const;
  TensorView view(nb::handle tensor, std::string_view name) const;
  // Reads uint8 as `dtype`. Pairs of e2m1 lie along the last axis.
  TensorView narrow_view(nb::handle tensor, std::string_view name, DType dtype) const;

  // An uninitialised tensor with the dtype and device of `like`.
  nb::object new_empty(nb::handle like, List<std::int64_t> shape) const;

  // Lets autograd notice that a tensor which it saved has been overwritten.
  void mark_written(nb::handle tensor) const;

  // Runs on the current stream of the device of `like`, with workspace from PyTorch's allocator. `build`
  // makes a Formula's graph from its forms.
  void launch(const StandardOp& op, List<TensorView> views, nb::handle like, nb::handle build = {});

 private:
  std::optional<DLTensor> try_describe(nb::handle tensor) const;
  DLTensor describe(nb::handle tensor) const;
  bool is_recorded(nb::handle tensor) const;
  DLTensor describe_meta(nb::handle tensor) const;
  Graph graph_of(const StandardOp& op, nb::handle build) const;
  Plan plan_for(const StandardOp& op, int device, nb::handle build);

  const ExchangeTable* exchange_;
  nb::object tensor_type_, parameter_type_, byte_type_;
  nb::object dispatch_modes_, is_tracing_, is_autocasting_, is_grad_enabled_, increment_version_;
  nb::object is_neg_, new_empty_, requires_grad_, forward_ad_, dual_level_;
  std::optional<Session> session_;
  Constraints constraints_;
  std::map<int, Session> device_sessions_;
  std::map<int, std::map<StandardOp, Plan>> plans_;  // by device
  std::optional<std::map<StandardOp, Graph>> recorded_;
  // What the latest description of a meta tensor points to.
  mutable std::vector<std::int64_t> meta_shape_, meta_strides_;
};

// Joins leading axes into one, to leave `rank`, if a single stride can step through them.
bool flatten(TensorView& view, int rank);

// Gives views of tensors whose leading axes are one, and holds the copies that this took.
class Flattener {
 public:
  explicit Flattener(const TorchHost& host) : host_(host) {}

  TensorView view(nb::handle tensor, std::string_view name, int rank = 2);

 private:
  const TorchHost& host_;
  std::vector<nb::object> copies_;
};

// Whether a kernel can fill `out` while it reads `inputs`. It errs towards no.
bool can_fill(const TensorView& out, List<TensorView> inputs);

}  // namespace kiln::python
