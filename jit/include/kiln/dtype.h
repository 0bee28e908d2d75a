// The element types of tensors.
#pragma once

#include <string_view>

#include "kiln/export.h"

namespace kiln {

// The numbers are fixed: the C interface uses them too.
enum class DType { f32 = 0, f16 = 1, bf16 = 2, e4m3 = 3, e5m2 = 4, e2m1 = 5, e8m0 = 6, i32 = 7, boolean = 8 };

KILN_API std::string_view dtype_name(DType dtype);
KILN_API int dtype_bits(DType dtype);

// Accepts Kiln's names and PyTorch's ("bfloat16", "torch.bfloat16"). Throws Error otherwise.
KILN_API DType parse_dtype(std::string_view name);

}  // namespace kiln
