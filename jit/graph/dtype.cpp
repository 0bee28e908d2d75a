// The names and widths of dtypes.
#include "kiln/dtype.h"

#include <array>
#include <vector>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

struct DTypeRow {
  std::string_view name;
  int bits;
  std::array<std::string_view, 2> torch_names;
};

// In the order of DType.
constexpr std::array<DTypeRow, 9> rows{{
    {"f32", 32, {"float32", "float"}},
    {"f16", 16, {"float16", "half"}},
    {"bf16", 16, {"bfloat16"}},
    {"e4m3", 8, {"float8_e4m3fn"}},
    {"e5m2", 8, {"float8_e5m2"}},
    {"e2m1", 4, {"float4_e2m1fn_x2"}},
    {"e8m0", 8, {"float8_e8m0fnu"}},
    {"i32", 32, {"int32", "int"}},
    {"bool", 8, {"bool"}},
}};

const DTypeRow& row_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= rows.size()) fail(ErrorCode::invalid_argument, "{} is not a dtype", static_cast<int>(dtype));
  return rows[index];
}

}  // namespace

std::string_view dtype_name(DType dtype) { return row_of(dtype).name; }

int dtype_bits(DType dtype) { return row_of(dtype).bits; }

DType parse_dtype(std::string_view name) {
  const std::string_view bare = name.starts_with("torch.") ? name.substr(6) : name;
  std::vector<std::string_view> names;
  for (const DTypeRow& row : rows) {
    if (name == row.name || (!bare.empty() && (bare == row.torch_names[0] || bare == row.torch_names[1]))) {
      return static_cast<DType>(names.size());
    }
    names.push_back(row.name);
  }
  // Dtypes are one edit from each other, so the nearest name would be no evidence of what was meant.
  fail(ErrorCode::invalid_argument, "{} is not a dtype; expected one of: {}, or PyTorch's name for it",
       quote(name), join(names));
}

}  // namespace kiln
