// The stored form of a variant: its parameter tables and launch shapes as text.
#pragma once

#include <string>
#include <string_view>

#include "jit/launch/variant.h"

namespace kiln {

std::string encode_variant(const Variant& variant);

// The result passes validate(). Throws Error (storage) for any other text, and for a step or a slot of
// unknown kind.
Variant decode_variant(std::string_view text, int kernel_count);

}  // namespace kiln
