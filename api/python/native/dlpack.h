// Reads the tensors of other libraries through DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kiln/plan.h"

namespace kiln::python {

namespace nb = nanobind;
using DLTensor = nb::dlpack::dltensor;

// DLPack's C exchange table, version 1, which describes a tensor with no call into Python and no allocation.
// Its functions return 0, or else set a Python exception.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeTable* previous_version;
  void* owning_functions[3];
  int (*describe)(void* object, DLTensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);

  // The table that a tensor type offers, or null.
  static const ExchangeTable* of(nb::handle type);

  // The stream on which the tensors' library is now queueing work.
  Stream stream_on(int device) const;
};

// Empty unless it is in CUDA memory, with a dtype and a rank that Kiln has.
std::optional<TensorView> try_view(const DLTensor& tensor);

// Throws Error (invalid_argument) instead, which starts with `name`.
TensorView to_view(const DLTensor& tensor, std::string_view name);

// The same for a tensor that should be e2m1 or e8m0, which may also come as uint8. Bytes of e2m1 become two
// elements each along `packed_axis`.
TensorView to_narrow_view(DLTensor tensor, std::string_view name, DType dtype, int packed_axis);

// Borrows the tensors of one launch, and chooses its stream.
class Borrower {
 public:
  // With no stream, the first tensor decides: its library's current stream if it says, else the default.
  explicit Borrower(std::optional<Stream> stream) : stream_(stream) {}

  DLTensor borrow(nb::handle object, std::string_view name);
  // From None, or a contiguous tensor of any dtype.
  Workspace workspace(nb::handle object);
  Stream stream() const { return stream_.value_or(nullptr); }

 private:
  std::optional<Stream> stream_;
  std::vector<nb::ndarray<nb::ro>> exported_;
};

}  // namespace kiln::python
