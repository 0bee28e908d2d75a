// The stored form of a variant.
#include "cache/format/variant_text.h"

#include <doctest/doctest.h>

#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

std::string refusal(const std::string& text) {
  try {
    decode_variant(text, 2);
    return "";
  } catch (const Error& error) {
    CHECK(error.code() == ErrorCode::storage);
    return error.what();
  }
}

TEST_CASE("the text of format 1 never changes") {
  Variant variant = sample_plan(0).variant;
  variant.name = "a,b";
  const std::string text =
      "3,a,b,3,2,2,"
      "5,cubin,0,256,5,"
      "10,tensor_map,1,a,0,0,1,0,2,2,4,4096,2,$0,1,6,$1 2 *,2,64,128,128,256,"
      "7,address,7,partial,128,-1,8,$0 256 *,"
      "6,stride,5,pitch,136,2,$1,"
      "4,size,1,m,144,2,$0,"
      "6,scalar,5,alpha,252,10,1065353216,"
      "27,$0 128 ceil_div 2 * 132 min,1,1,1,1,384,2,200000,1,"
      "5,cubin,1,8,1,7,address,1,c,0,2,1,0,2,$0,1,2,1,3,128,1,0,0,"
      "9,$0 1024 *,1,8,the rows,2,$0,0,1073741824,";
  CHECK(encode_variant(variant) == text);
  CHECK(decode_variant(text, 2) == variant);
}

TEST_CASE("a box may depend on a size") {
  Variant variant = sample_plan(0).variant;
  variant.steps[0].table.slots[0].map.box[1] = min(Expr::variable(0), 128);
  CHECK(encode_variant(variant).find(",2,64,0,10,$0 128 min,128,") != std::string::npos);
  CHECK(decode_variant(encode_variant(variant), 2) == variant);
}

TEST_CASE("a step or a slot of unknown kind is refused") {
  const auto with = [](const std::string& known, const std::string& unknown) {
    std::string text = encode_variant(sample_plan(0).variant);
    return text.replace(text.find(known), known.size(), unknown);
  };
  CHECK(refusal(with("5,cubin", "6,vendor")) == "its table has a step of unknown kind");
  CHECK(refusal(with("6,stride", "6,handle")) == "its table has a slot of unknown kind");
}

TEST_CASE("whatever would lead a launch out of bounds is refused") {
  const auto refused = [](const char* what, const auto& spoil) {
    Variant variant = sample_plan(0).variant;
    spoil(variant.steps[0], variant.steps[0].table.slots);
    return mentions(refusal(encode_variant(variant)), what);
  };
  CHECK(refused("names no kernel", [](Step& step, auto&) { step.kernel = 2; }));
  CHECK(refused("bad expression", [](Step& step, auto&) { step.shape.grid[2] = Expr::variable(2); }));
  CHECK(refused("overlaps", [](Step&, auto& slots) { slots[1].offset = 0; }));
  CHECK(refused("lies outside", [](Step&, auto& slots) { slots[4].offset = -1; }));
  CHECK(refused("not a valid tensor map", [](Step&, auto& slots) { slots[0].map.box.pop_back(); }));
  CHECK(refused("not a valid tensor map", [](Step&, auto& slots) {
    slots[0].map = {2, std::vector<Expr>(6, 1), std::vector<Expr>(5, 16), std::vector<Expr>(6, 8)};
  }));
  CHECK(refusal("1,a,65,0,") == "its table has a bad count");
  CHECK(refusal("1,a,4294967297,0,") == "its table has a bad number");
}

TEST_CASE("text that is cut short, runs on or claims a vast list is refused") {
  const std::string text = encode_variant(sample_plan(0).variant);
  for (std::size_t size = 0; size < text.size(); ++size) CHECK(refusal(text.substr(0, size)) != "");
  CHECK(refusal(text + "0,") != "");
  CHECK(refusal("1,a,0,0,4000000000,") == "its table has a bad length");
}

}  // namespace
}  // namespace kiln
