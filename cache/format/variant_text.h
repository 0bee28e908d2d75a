// The stored form of a variant: its parameter tables and launch shapes as text.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "jit/launch/variant.h"

namespace kiln {

// In the order of SlotKind. The words are stored, so the enum is free to change.
inline constexpr std::array<std::string_view, 5> slot_kinds{"address", "tensor_map", "size", "stride",
                                                            "scalar"};

std::string encode_variant(const Variant& variant);

// The result passes validate(). Throws Error (storage) for any other text, and for a step or a slot of
// unknown kind.
Variant decode_variant(std::string_view text, int kernel_count);

}  // namespace kiln
