// Runs plans on a set of tensors on the GPU.
#include "api/tuning/trial.h"

#include <algorithm>

#include "jit/graph/layout.h"
#include "jit/launch/device_timer.h"
#include "jit/reference/checker.h"
#include "jit/reference/processor.h"
#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

// L2 does not evict strictly by age, so the copies exceed it many times over. So do those of scripts/bench.
constexpr std::int64_t l2_multiple = 10;
constexpr std::int64_t most_copies = 512;
constexpr std::int64_t most_copied_bytes = std::int64_t{12} << 30;
// What allocators give, and so what a tensor that is fit for vector access usually has.
constexpr int usual_align = 256;

// Copies of a set's tensors, enough that a run finds none of its own in L2.
class Rotation {
 public:
  Rotation(reference::GpuProcessor& gpu, const reference::TensorSet& tensors) {
    const std::vector<TensorDef>& declared = tensors.def().tensors;
    std::int64_t spanned = 1;
    for (int i = 0; i < std::ssize(declared); ++i) spanned += tensors.span_bytes(i);
    const std::int64_t wanted =
        ceil_div(l2_multiple * gpu.profile().l2_bytes, std::max<std::int64_t>(tensors.touched_bytes(), 1));
    addresses_.resize(
        std::clamp<std::int64_t>(std::min(wanted, most_copied_bytes / spanned), 1, most_copies));

    for (int i = 0; i < std::ssize(declared); ++i) {
      if (declared[i].alias == -1) {
        add_copies(gpu, tensors.arrays()[i].data, tensors.span_bytes(i), tensors.alignment(i));
        continue;
      }
      for (std::vector<const void*>& copy : addresses_) copy.push_back(copy[declared[i].alias]);
    }
  }

  int copies() const { return static_cast<int>(addresses_.size()); }
  const std::vector<const void*>& addresses(int copy) const { return addresses_[copy]; }

 private:
  void add_copies(reference::GpuProcessor& gpu, const reference::u8* original, std::int64_t bytes,
                  int declared_align) {
    const int align = declared_align < useful_align ? declared_align : std::max(declared_align, usual_align);
    const std::int64_t period = 2 * std::max(align, usual_align);
    const std::int64_t pitch = round_up(bytes, period);
    reference::u8* first = reference::exactly_aligned(
        memory_.emplace_back(gpu.allocate(pitch * copies() + period)).get(), align);
    for (int copy = 0; copy < copies(); ++copy) addresses_[copy].push_back(first + copy * pitch);
    if (bytes == 0) return;
    gpu.copy(first, original, bytes);
    for (int done = 1; done < copies(); done *= 2) {
      gpu.copy(first + done * pitch, first, std::min(done, copies() - done) * pitch);
    }
  }

  std::vector<reference::Memory> memory_;
  std::vector<std::vector<const void*>> addresses_;
};

}  // namespace

struct Trial::State {
  State(const Graph& graph, List<Dim> dims, const TrialOptions& options)
      : tensors(gpu, graph, dims, options) {}

  reference::GpuProcessor gpu;
  reference::TensorSet tensors;
  std::vector<TensorView> views;
};

Trial::Trial(const Graph& graph, List<Dim> dims, const TrialOptions& options)
    : state_(std::make_unique<State>(graph, dims, options)) {
  for (const reference::Array& array : state_->tensors.arrays()) {
    const reference::Extents shape = extents_of(array), strides(array.stride, array.stride + array.rank);
    const DType dtype = state_->tensors.def().tensors[state_->views.size()].dtype;
    state_->views.emplace_back(array.data, dtype, shape, strides);
  }
  state_->gpu.stream().synchronize();
}

Trial::~Trial() = default;

void Trial::run(const Plan& plan) {
  const Workspace scratch = workspace(plan.workspace_bytes_for(views()));
  reset();
  plan.execute(views(), stream(), scratch);
  // A fault of the plan shows here, and not in the midst of the reference.
  state_->gpu.stream().synchronize();
}

Verdict Trial::check(const Plan& plan) {
  run(plan);
  return verify();
}

bool Trial::agree(List<Plan> plans) {
  run(plans[0]);
  const std::vector<reference::Tensor> first = state_->tensors.save_outputs();
  return std::all_of(plans.begin() + 1, plans.end(), [&](const Plan& plan) {
    run(plan);
    return state_->tensors.outputs_are_near(first);
  });
}

std::vector<double> Trial::time(List<Plan> plans, double budget_ms_each) {
  if (system_driver().is_simulated) fail(ErrorCode::device, "a simulated GPU cannot time a plan");
  const reference::TensorSet& tensors = state_->tensors;
  std::vector<Dim> dims;
  for (const std::string& symbol : tensors.def().symbols)
    dims.push_back({symbol, tensors.symbols()[dims.size()]});
  std::vector<Launch> launches;
  std::size_t bytes = 0;
  for (const Plan& plan : plans)
    bytes = std::max(bytes, launches.emplace_back(plan.prepare(dims)).workspace_bytes());
  const Workspace scratch = workspace(bytes);

  state_->tensors.reset();
  const Rotation rotation(state_->gpu, tensors);
  state_->gpu.stream().synchronize();
  std::vector<Candidate> candidates;
  candidates.reserve(launches.size());
  for (Launch& launch : launches) {
    candidates.emplace_back([&](int copy) { launch.run(rotation.addresses(copy), stream(), scratch); });
  }
  return time_candidates(state_->gpu.stream(), candidates, rotation.copies(), budget_ms_each);
}

void Trial::reset() {
  state_->tensors.reset();
  // A `constant` input may be read before earlier work on the stream has finished.
  state_->gpu.stream().synchronize();
}

Verdict Trial::verify() { return state_->tensors.verify(); }

const std::vector<TensorView>& Trial::views() const { return state_->views; }

std::vector<const void*> Trial::addresses() const {
  std::vector<const void*> result;
  for (const TensorView& view : views()) result.push_back(view.data);
  return result;
}

Stream Trial::stream() const { return state_->gpu.stream().get(); }

Workspace Trial::workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  reference::u8* data = state_->tensors.workspace(static_cast<std::int64_t>(bytes));
  // The caller may use it on another stream.
  state_->gpu.stream().synchronize();
  return {data, bytes};
}

std::vector<double> Trial::read(std::string_view tensor) {
  return reference::read_values(state_->gpu, state_->tensors.array(tensor));
}

}  // namespace kiln
