// Reads the tensors of other libraries through DLPack.
#include "api/python/native/dlpack.h"

#include <nanobind/stl/pair.h>

#include "jit/support/fail.h"

namespace kiln::python {
namespace {

using Code = nb::dlpack::dtype_code;

bool is_cuda(std::int32_t device_type) {
  return device_type == nb::device::cuda::value || device_type == nb::device::cuda_managed::value;
}

// DLPack gives all managed memory the device 0, though any GPU can use it.
int ordinal_of(std::int32_t device_type, int device_id) {
  return device_type == nb::device::cuda_managed::value ? current_device : device_id;
}

void require_cuda(std::int32_t device_type, std::string_view name) {
  if (!is_cuda(device_type))
    fail(ErrorCode::invalid_argument, "{}: the tensor is not on a CUDA device", name);
}

std::optional<DType> to_dtype(nb::dlpack::dtype dtype) {
  struct Spelling {
    Code code;
    int bits;
    DType dtype;
  };
  static constexpr Spelling spellings[] = {
      {Code::Bfloat, 16, DType::bf16},        {Code::Float, 16, DType::f16},
      {Code::Float, 32, DType::f32},          {Code::Int, 32, DType::i32},
      {Code::Float8_E4M3FN, 8, DType::e4m3},  {Code::Float8_E5M2, 8, DType::e5m2},
      {Code::Float8_E8M0FNU, 8, DType::e8m0}, {Code::Float4_E2M1FN, 4, DType::e2m1},
      {Code::Bool, 8, DType::boolean}};
  for (const Spelling& spelling : spellings)
    if (spelling.code == Code{dtype.code} && spelling.bits == dtype.bits && dtype.lanes == 1)
      return spelling.dtype;
  return std::nullopt;
}

void* address_of(const DLTensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

}  // namespace

const ExchangeTable* ExchangeTable::of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (table && table->major_version != 1) table = table->previous_version;
  return table && table->describe ? table : nullptr;
}

Stream ExchangeTable::stream_on(int device) const {
  void* stream = nullptr;
  if (current_stream(nb::device::cuda::value, device, &stream) != 0) throw nb::python_error();
  return static_cast<Stream>(stream);
}

std::optional<TensorView> try_view(const DLTensor& tensor) {
  const std::optional<DType> dtype = to_dtype(tensor.dtype);
  if (!is_cuda(tensor.device.device_type) || !dtype || tensor.ndim > max_rank) return std::nullopt;
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  return TensorView(address_of(tensor), *dtype, std::span<const std::int64_t>(tensor.shape, rank),
                    std::span<const std::int64_t>(tensor.strides, tensor.strides ? rank : 0),
                    ordinal_of(tensor.device.device_type, tensor.device.device_id));
}

TensorView to_view(const DLTensor& tensor, std::string_view name) {
  if (const std::optional<TensorView> view = try_view(tensor)) return *view;
  require_cuda(tensor.device.device_type, name);
  if (tensor.ndim > max_rank)
    fail(ErrorCode::invalid_argument, "{}: it has {} axes, and the limit is {}", name, tensor.ndim, max_rank);
  fail(ErrorCode::invalid_argument,
       "{}: its {}-bit dtype is none of f32, f16, bf16, e4m3, e5m2, e2m1, e8m0, i32 and bool", name,
       tensor.dtype.bits * tensor.dtype.lanes);
}

TensorView to_narrow_view(DLTensor tensor, std::string_view name, DType dtype, int packed_axis) {
  const auto [code, bits, lanes] = tensor.dtype;
  const bool is_bytes = Code{code} == Code::UInt && bits == 8 && lanes == 1;
  const bool is_pairs = Code{code} == Code::Float4_E2M1FN && lanes == 2;
  if (!is_bytes && !is_pairs) return to_view(tensor, name);

  tensor.dtype = {static_cast<std::uint8_t>(Code::Float8_E8M0FNU), 8, 1};
  TensorView view = to_view(tensor, name);
  view.dtype = is_pairs ? DType::e2m1 : dtype;
  if (dtype != DType::e2m1 || packed_axis >= view.rank) return view;
  if (view.shape[packed_axis] > 1 && view.stride[packed_axis] != 1) {
    fail(ErrorCode::invalid_argument,
         "{}: its pairs of e2m1 lie along axis {}, so that stride must be 1, not {}", name, packed_axis,
         view.stride[packed_axis]);
  }
  for (int axis = 0; axis < view.rank; ++axis) view.stride[axis] *= 2;
  view.shape[packed_axis] *= 2;
  view.stride[packed_axis] = 1;
  return view;
}

DLTensor Borrower::borrow(nb::handle object, std::string_view name) {
  DLTensor tensor;
  if (const ExchangeTable* table = ExchangeTable::of(object.type())) {
    if (table->describe(object.ptr(), &tensor) != 0) {
      nb::python_error cause;
      nb::raise_from(cause, PyExc_ValueError, "%s: the tensor has no memory to read",
                     std::string(name).c_str());
    }
    require_cuda(tensor.device.device_type, name);
    if (!stream_) stream_ = table->stream_on(tensor.device.device_id);
    return tensor;
  }

  if (!nb::hasattr(object, "__dlpack__"))
    throw nb::type_error(
        fmt::format("{}: expected a DLPack tensor, not {}", name, nb::inst_name(object).c_str()).c_str());
  require_cuda(nb::cast<std::pair<int, int>>(object.attr("__dlpack_device__")()).first, name);
  stream_ = stream();
  // The exporter makes this stream wait for the tensor's contents. DLPack calls the default stream 1.
  const std::uintptr_t consumer = *stream_ ? reinterpret_cast<std::uintptr_t>(*stream_) : 1;
  const nb::object capsule = object.attr("__dlpack__")(nb::arg("stream") = consumer);
  const auto& array = exported_.emplace_back(nb::cast<nb::ndarray<nb::ro>>(capsule, false));
  return {.data = const_cast<void*>(array.data()),
          .device = {array.device_type(), array.device_id()},
          .ndim = static_cast<std::int32_t>(array.ndim()),
          .dtype = array.dtype(),
          .shape = const_cast<std::int64_t*>(array.shape_ptr()),
          .strides = const_cast<std::int64_t*>(array.stride_ptr())};
}

Workspace Borrower::workspace(nb::handle object) {
  if (object.is_none()) return {};
  const DLTensor tensor = borrow(object, "workspace");
  std::int64_t elements = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (elements > 0 && tensor.shape[axis] > 1 && tensor.strides && tensor.strides[axis] != elements)
      fail(ErrorCode::invalid_argument, "workspace: the tensor is not contiguous");
    elements *= tensor.shape[axis];
  }
  return {address_of(tensor),
          static_cast<std::size_t>(elements) * tensor.dtype.bits * tensor.dtype.lanes / 8};
}

}  // namespace kiln::python
