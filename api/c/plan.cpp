// The plan and launch functions of kiln.h. Those that launch do not touch the heap.
#include <llvm/ADT/SmallVector.h>

#include "api/c/boundary.h"
#include "jit/graph/graph_def.h"

using namespace kiln;
using namespace kiln::c;

namespace {

static_assert(KILN_F32 == int(DType::f32) && KILN_I32 == int(DType::i32));
static_assert(KILN_CURRENT_DEVICE == current_device);

llvm::SmallVector<Dim, max_symbols> read_dims(const kiln_dim* dims, std::size_t count) {
  llvm::SmallVector<Dim, max_symbols> result;
  for (const kiln_dim& dim : array(dims, count, max_symbols, "dims"))
    result.push_back({required(dim.symbol, "a dim's symbol"), dim.value});
  return result;
}

TensorView read_tensor(const kiln_tensor& tensor, std::size_t index) {
  const auto refuse = [&](std::string_view rule) {
    fail(ErrorCode::invalid_argument, "tensors[{}]: {}", index, rule);
  };
  if (tensor.dtype < KILN_F32 || tensor.dtype > KILN_I32)
    refuse(fmt::format("{} is not a dtype", tensor.dtype));
  if (tensor.rank > max_rank)
    refuse(fmt::format("the rank is {}, over the limit of {}", tensor.rank, max_rank));
  if (tensor.rank > 0 && tensor.shape == nullptr) refuse("the shape is null");
  return {tensor.data, static_cast<DType>(tensor.dtype), std::span(tensor.shape, tensor.rank),
          std::span(tensor.stride, tensor.stride != nullptr ? tensor.rank : 0), tensor.device};
}

const Plan& unwrap(const kiln_plan* plan) { return required(plan, "plan")->plan; }

}  // namespace

void kiln_plan_free(kiln_plan* plan) { delete plan; }

kiln_status kiln_plan_workspace_bytes(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count,
                                      size_t* bytes) {
  return guard([&] { *required(bytes, "bytes") = unwrap(plan).workspace_bytes(read_dims(dims, dim_count)); });
}

kiln_status kiln_plan_max_workspace_bytes(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count,
                                          size_t* bytes) {
  return guard(
      [&] { *required(bytes, "bytes") = unwrap(plan).max_workspace_bytes(read_dims(dims, dim_count)); });
}

kiln_status kiln_plan_execute(const kiln_plan* plan, const kiln_tensor* tensors, size_t tensor_count,
                              kiln_stream stream, void* workspace, size_t workspace_bytes) {
  return guard([&] {
    llvm::SmallVector<TensorView, max_tensors> views;
    for (const kiln_tensor& tensor : array(tensors, tensor_count, max_tensors, "tensors"))
      views.push_back(read_tensor(tensor, views.size()));
    unwrap(plan).execute(List<TensorView>(views), stream, {workspace, workspace_bytes});
  });
}

kiln_status kiln_launch_create(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count, int device,
                               kiln_launch** launch) {
  return create(launch, "launch", [&] { return unwrap(plan).prepare(read_dims(dims, dim_count), device); });
}

void kiln_launch_free(kiln_launch* launch) { delete launch; }

kiln_status kiln_launch_run(kiln_launch* launch, const void* const* addresses, size_t address_count,
                            kiln_stream stream, void* workspace, size_t workspace_bytes) {
  return guard([&] {
    required(launch, "launch")
        ->launch.run(array(addresses, address_count, max_tensors, "addresses"), stream,
                     {workspace, workspace_bytes});
  });
}

kiln_status kiln_launch_resize(kiln_launch* launch, const kiln_dim* dims, size_t dim_count) {
  return guard([&] { required(launch, "launch")->launch.resize(read_dims(dims, dim_count)); });
}

kiln_status kiln_launch_workspace_bytes(const kiln_launch* launch, size_t* bytes) {
  return guard([&] { *required(bytes, "bytes") = required(launch, "launch")->launch.workspace_bytes(); });
}
