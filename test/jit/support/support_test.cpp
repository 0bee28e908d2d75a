// Keys, suggestions, escaping and the log.
#include <doctest/doctest.h>

#include "jit/support/hash.h"
#include "jit/support/logger.h"
#include "jit/support/text.h"
#include "kiln/error.h"

namespace kiln {
namespace {

TEST_CASE("a key depends on where its fields end, and reads back from its digits") {
  const Key key = hash_fields({"ab", "c"});
  CHECK(key != hash_fields({"a", "bc"}));
  CHECK(key != hash_fields({"ab", "c", ""}));
  CHECK(Key::from_hex(key.hex()) == key);
  CHECK(Key{1, 0xab}.hex() == "000000000000000100000000000000ab");
  CHECK_FALSE(Key::from_hex("abc"));
  CHECK_FALSE(Key::from_hex(std::string(31, '0') + "g"));
}

TEST_CASE("a near name is suggested, and otherwise all are listed") {
  CHECK(suggest("bais", {"x", "bias"}) == "; did you mean \"bias\"?");
  CHECK(suggest("BIAS", {"x", "bias"}) == "; did you mean \"bias\"?");
  CHECK(suggest("residual", {"x", "a\nb"}) == "; expected one of: x, a\\u000ab");
  CHECK(suggest("x", {}).empty());
}

TEST_CASE("control characters and stray bytes are escaped, and other text is kept") {
  CHECK(printable("naïve © 重み") == "naïve © 重み");
  CHECK(printable("\x1b[2J\x7f\xc2\x9b") == "\\u001b[2J\\u007f\\u009b");
  CHECK(printable("a\xc2") == "a\\u00c2");
  CHECK(quote("\"\\\t") == R"("\"\\\u0009")");
}

TEST_CASE("the log passes on messages from its level up, and outlives a sink that throws") {
  std::string seen;
  const Logger log(parse_log_level("warning"), [&](LogLevel /*level*/, std::string_view message) {
    seen += message;
    throw std::runtime_error("full");
  });
  log(LogLevel::info, "dropped");
  log(LogLevel::warning, "{} ", "{}");
  log(LogLevel::error, "{}", 2);
  CHECK(seen == "{} 2");
  CHECK_THROWS_WITH_AS(parse_log_level("debgu"), doctest::Contains("did you mean \"debug\""), Error);
}

}  // namespace
}  // namespace kiln
