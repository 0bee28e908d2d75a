// Reads a Redis URL. Any part of one that is malformed may be its password, so no message quotes it.
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <tuple>

#include "cache/redis.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

void require(bool holds, const char* rule) {
  if (holds) return;
  fail(ErrorCode::invalid_argument,
       "KILN_REMOTE must read redis://[[user]:password@]host[:port][/database], {}", rule);
}

std::string unescape(llvm::StringRef text) {
  std::string plain;
  for (; !text.empty(); text = text.drop_front()) {
    unsigned byte = static_cast<unsigned char>(text.front());
    if (byte == '%') {
      require(text.size() > 2 && !text.substr(1, 2).getAsInteger(16, byte),
              "with %25 for a % in the password");
      text = text.drop_front(2);
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

}  // namespace

RedisAddress RedisAddress::parse(std::string_view url) {
  RedisAddress address;
  llvm::StringRef rest = llvm::StringRef(url).trim();
  require(!rest.startswith("rediss://"), "and TLS is not supported");
  require(rest.consume_front("redis://"), "with redis:// in front");
  if (rest.contains('@')) {
    const llvm::StringRef login = rest.rsplit('@').first;
    // As redis-cli has it, a name alone is a password.
    if (login.contains(':')) address.user = unescape(login.split(':').first);
    address.password = unescape(login.contains(':') ? login.split(':').second : login);
    rest = rest.rsplit('@').second;
  }
  auto [host, database] = rest.split('/');
  llvm::StringRef port;
  if (host.consume_front("[")) {
    require(host.contains(']'), "with an IPv6 address between [ and ]");
    std::tie(host, port) = host.split(']');
    require(port.empty() || port.consume_front(":"), "with a colon before the port");
  } else {
    std::tie(host, port) = host.split(':');
  }
  const auto is_in_names = [](char letter) {
    return llvm::isAlnum(letter) || llvm::StringRef(".-_:").contains(letter);
  };
  require(!host.empty() && std::all_of(host.begin(), host.end(), is_in_names),
          "with a host's name or address");
  address.host = host.str();
  require(port.empty() || (!port.getAsInteger(10, address.port) && 0 < address.port && address.port <= 65535),
          "with a port from 1 to 65535");
  require(database.empty() || (!database.getAsInteger(10, address.database) && address.database >= 0),
          "with a number for the database");
  return address;
}

}  // namespace kiln
