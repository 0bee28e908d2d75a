// Encodes each kind of slot.
#include "jit/launch/slots.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "jit/launch/tables.h"

namespace kiln {
namespace {

// An empty tensor's address and the stride of an axis with one element may be anything, and are never
// followed. The driver checks them all the same, so it is given these.
constexpr std::uintptr_t unused_address = 256;
constexpr cuuint64_t unused_stride = 16;

std::byte* field(const Slot& slot, ParamLine* params) {
  return reinterpret_cast<std::byte*>(params) + slot.offset;
}

template <class T>
void put(const Slot& slot, ParamLine* params, T value) {
  std::memcpy(field(slot, params), &value, sizeof value);
}

void* address_of(const Slot& slot, Values values, const void* base) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(base) +
                                 slot.location.byte_offset.evaluate(values));
}

CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle(int bytes) {
  switch (bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

CUtensorMapL2promotion l2_promotion(int bytes) {
  switch (bytes) {
    case 64: return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
    case 128: return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    case 256: return CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    default: return CU_TENSOR_MAP_L2_PROMOTION_NONE;
  }
}

bool encode_map(const Driver& driver, const TensorMapRecipe& recipe, Values values, void* address,
                CUtensorMap* map) {
  static constexpr std::array<cuuint32_t, max_map_rank> every_element{1, 1, 1, 1, 1};
  std::array<cuuint64_t, max_map_rank> extents{};
  std::array<cuuint64_t, max_map_rank> strides{};
  std::array<cuuint32_t, max_map_rank> box{};
  const std::size_t rank = recipe.extents.size();
  bool empty = false;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::int64_t extent = recipe.extents[axis].evaluate(values);
    empty = empty || extent == 0;
    extents[axis] = extent;
    box[axis] = recipe.box[axis];
    if (axis > 0)
      strides[axis - 1] = extent > 1 ? recipe.byte_strides[axis - 1].evaluate(values) : unused_stride;
  }
  if (empty) {
    extents.fill(1);
    strides.fill(unused_stride);
    address = reinterpret_cast<void*>(unused_address);
  }
  driver.check(
      driver.encode_tensor_map(map, data_type(recipe.element_bytes), rank, address, extents.data(),
                               strides.data(), box.data(), every_element.data(),
                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle(recipe.swizzle_bytes),
                               l2_promotion(recipe.l2_promotion_bytes), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "encoding a tensor map");
  return !empty;
}

}  // namespace

bool write_slot(const Driver& driver, const Slot& slot, Values values, const void* base, ParamLine* params) {
  switch (slot.kind) {
    case SlotKind::tensor_map:
      return encode_map(driver, slot.map, values, address_of(slot, values, base),
                        reinterpret_cast<CUtensorMap*>(field(slot, params)));
    case SlotKind::address: put(slot, params, address_of(slot, values, base)); break;
    case SlotKind::stride: put(slot, params, slot.value.evaluate(values)); break;
    case SlotKind::size:
    case SlotKind::scalar: put(slot, params, static_cast<std::uint32_t>(slot.value.evaluate(values))); break;
  }
  return true;
}

void move_slot(const Driver& driver, const Slot& slot, Values values, const void* base, ParamLine* params) {
  void* address = address_of(slot, values, base);
  if (slot.kind == SlotKind::address) return put(slot, params, address);
  driver.check(
      driver.replace_tensor_map_address(reinterpret_cast<CUtensorMap*>(field(slot, params)), address),
      "moving a tensor map");
}

}  // namespace kiln
