// Encodes each kind of slot.
#include "jit/launch/slots.h"

namespace kiln {
namespace {

// An empty tensor's address and the stride of an axis with one element may be anything, and are never
// followed. The driver checks them all the same, so it is given unused_address and this.
constexpr cuuint64_t unused_stride = 16;

template <class T>
void put(void* field, T value) {
  std::memcpy(field, &value, sizeof value);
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

}  // namespace

SlotWriter::SlotWriter(const Slot& slot)
    : kind_(slot.kind),
      offset_(slot.offset),
      value_(has_location(slot.kind) ? slot.location.byte_offset : slot.value),
      rank_(slot.kind == SlotKind::tensor_map ? slot.map.extents.size() : 0),
      data_type_(data_type(slot.map.element_bytes)),
      swizzle_(swizzle(slot.map.swizzle_bytes)),
      l2_promotion_(l2_promotion(slot.map.l2_promotion_bytes)) {
  for (std::size_t axis = 0; axis < rank_; ++axis) {
    axes_[axis].box = Formula(slot.map.box[axis]);
    axes_[axis].extent = Formula(slot.map.extents[axis]);
    if (axis > 0) axes_[axis].byte_stride = Formula(slot.map.byte_strides[axis - 1]);
  }
}

bool SlotWriter::encode_map(const Driver& driver, Values values, void* address, CUtensorMap* map) const {
  static constexpr std::array<cuuint32_t, max_map_rank> every_element{1, 1, 1, 1, 1};
  std::array<cuuint64_t, max_map_rank> extents{};
  std::array<cuuint64_t, max_map_rank> strides{};
  std::array<cuuint32_t, max_map_rank> box{};
  bool empty = false;
  for (std::size_t axis = 0; axis < rank_; ++axis) {
    const std::int64_t extent = axes_[axis].extent(values);
    empty = empty || extent == 0;
    extents[axis] = extent;
    box[axis] = axes_[axis].box(values);
    if (axis > 0) strides[axis - 1] = extent > 1 ? axes_[axis].byte_stride(values) : unused_stride;
  }
  if (empty) {
    extents.fill(1);
    strides.fill(unused_stride);
    address = reinterpret_cast<void*>(unused_address);
  }
  driver.check(driver.encode_tensor_map(map, data_type_, rank_, address, extents.data(), strides.data(),
                                        box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        swizzle_, l2_promotion_, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "encoding a tensor map");
  return !empty;
}

Anchor SlotWriter::write(const Driver& driver, Values values, const void* base, ParamLine* params) const {
  void* field = reinterpret_cast<std::byte*>(params) + offset_;
  const std::int64_t value = value_(values);
  Anchor anchor{Anchor::Kind::none, offset_, value};
  switch (kind_) {
    case SlotKind::tensor_map:
      if (encode_map(driver, values, anchor.address(base), static_cast<CUtensorMap*>(field))) {
        anchor.kind = Anchor::Kind::tensor_map;
      }
      break;
    case SlotKind::address:
      put(field, anchor.address(base));
      anchor.kind = Anchor::Kind::address;
      break;
    case SlotKind::stride: put(field, value); break;
    case SlotKind::size:
    case SlotKind::scalar: put(field, static_cast<std::uint32_t>(value)); break;
  }
  return anchor;
}

}  // namespace kiln
