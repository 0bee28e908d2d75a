// Decoding, rounding and comparing elements.
#include <bit>
#include <cmath>
#include <random>

#include "test/jit/reference/plain.h"

namespace kiln::reference {

TEST_CASE("known bit patterns decode to their values") {
  struct Known {
    DType dtype;
    u32 bits;
    double value;
  };
  for (const auto& [dtype, bits, value] :
       {Known{DType::f16, 0x3c00, 1}, Known{DType::f16, 0x7bff, 65504}, Known{DType::f16, 0x0001, 0x1p-24},
        Known{DType::f16, 0xfc00, -INFINITY}, Known{DType::bf16, 0xc049, -3.140625},
        Known{DType::bf16, 0x7f80, INFINITY}, Known{DType::e4m3, 0x7e, 448}, Known{DType::e4m3, 0x78, 256},
        Known{DType::e4m3, 0x01, 0x1p-9}, Known{DType::e5m2, 0x7b, 57344}, Known{DType::e5m2, 0x7c, INFINITY},
        Known{DType::e2m1, 0x1, 0.5}, Known{DType::e2m1, 0x5, 3}, Known{DType::e2m1, 0xf, -6},
        Known{DType::e8m0, 0, 0x1p-127}, Known{DType::e8m0, 128, 2}, Known{DType::i32, 0xfffffffe, -2}}) {
    CHECK(format_of(dtype).decode(bits) == value);
  }
}

TEST_CASE("every narrow value survives encoding, and every tie goes to the even neighbour") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    const Format format = format_of(dtype);
    CHECK(std::isnan(format.decode(format.encode(NAN))));
    CHECK(std::isnan(format.decode(2 * format.sign_bit() - 1)));
    int faults = 0;
    for (u32 bits = 0; format.decode(bits) < format.largest; ++bits) {
      const double low = format.decode(bits), tie = (low + format.decode(bits + 1)) / 2;
      faults += format.encode(low) != bits || format.encode(-low) != (bits | format.sign_bit());
      faults += format.encode(tie) != bits + bits % 2;
      faults += format.encode(std::nextafter(tie, 0)) != bits || format.encode(tie * (1 + 1e-15)) != bits + 1;
    }
    CHECK(faults == 0);
  }
}

TEST_CASE("f32 rounds as the processor does, over its whole range") {
  std::mt19937 random(1);
  const Format format = format_of(DType::f32);
  int faults = 0;
  for (int i = 0; i < 20000; ++i) {
    const double number = std::ldexp(random() - 0x1p31, static_cast<int>(random() % 300) - 190);
    faults += format.encode(number) != std::bit_cast<u32>(static_cast<float>(number));
  }
  CHECK(faults == 0);
}

TEST_CASE("FP8 saturates, and f16 overflows") {
  CHECK(format_of(DType::e4m3).round(1e6) == 448);
  CHECK(format_of(DType::e5m2).round(-INFINITY) == -57344);
  CHECK(format_of(DType::f16).round(65519) == 65504);
  CHECK(format_of(DType::f16).round(65520) == INFINITY);
}

TEST_CASE("a stored element fits only if some value within the bound rounds to it") {
  const Format half = format_of(DType::f16);
  CHECK(misfit(2048, {2049, 0}, half) == 1);
  CHECK(misfit(2050, {2048.5, 0}, half) > 1);
  CHECK(misfit(2050, {2048.5, 0.5}, half) <= 1);
  CHECK(misfit(NAN, {NAN, 0}, half) == 0);
  CHECK(misfit(NAN, {1, 1e30}, half) > 1);
  CHECK(misfit(1, {NAN, 0}, half) > 1);
  CHECK(misfit(-INFINITY, {-INFINITY, 0}, half) == 0);
  CHECK(misfit(-65504, {-INFINITY, 0}, half) > 1);
  CHECK(misfit(INFINITY, {-INFINITY, 0}, half) > 1);
  CHECK(misfit(INFINITY, {65510, 20}, half) == 0);
  CHECK(misfit(INFINITY, {65510, 1}, half) > 1);
  CHECK(misfit(448, {1000, 1}, format_of(DType::e4m3)) == 0);
}

TEST_CASE("a rounding is exact unless it may flip") {
  const Format half = format_of(DType::f16);
  CHECK(rounded({2048.5, 0.25}, half).error == 0);
  CHECK(rounded({2048.9, 0.25}, half).error == 2);
}

}  // namespace kiln::reference
