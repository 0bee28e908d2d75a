// The remote backend on a Redis or Valkey server. This is the only file that calls hiredis.
#include "cache/remote/redis.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringRef.h>

#ifdef KILN_HAS_HIREDIS
#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <sys/socket.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <tuple>
#include <vector>

#include "cache/local/database.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Command = std::initializer_list<std::string_view>;

struct Reply {
  bool refused = false;
  std::optional<std::string> text;
  std::int64_t number = 0;
};

#ifdef KILN_HAS_HIREDIS

// One connection, with one deadline for all that is done on it. hiredis connects, formats and parses, but the
// bytes are moved here: its writes raise SIGPIPE, and its time-out starts again with each byte that arrives.
class RedisConnection {
 public:
  RedisConnection(const RedisAddress& address, std::chrono::milliseconds timeout)
      : timeout_(timeout),
        deadline_(std::chrono::steady_clock::now() + timeout),
        context_(redisConnectWithTimeout(address.host.c_str(), address.port,
                                         {timeout.count() / 1000, timeout.count() % 1000 * 1000}),
                 redisFree) {
    if (!context_) throw std::bad_alloc();
    if (context_->err != 0) fail(ErrorCode::storage, "{}", static_cast<const char*>(context_->errstr));
    fcntl(context_->fd, F_SETFD, FD_CLOEXEC);
  }

  Reply request(Command command) {
    send_command(command);
    void* parsed = nullptr;
    for (bool is_first = true; parsed == nullptr; is_first = false) {
      wait_for(POLLIN);
      std::array<char, 1 << 14> buffer;
      const std::size_t count = bytes_moved(recv(context_->fd, buffer.data(), buffer.size(), 0));
      // No command here gets a list or a map, and hiredis would allocate all that one claims to hold.
      const bool is_single = !is_first || std::string_view("+-:$").find(buffer[0]) != std::string_view::npos;
      if (!is_single || redisReaderFeed(context_->reader, buffer.data(), count) != REDIS_OK ||
          redisReaderGetReply(context_->reader, &parsed) != REDIS_OK) {
        fail(ErrorCode::storage, "it does not answer as Redis does");
      }
    }
    const std::unique_ptr<redisReply, decltype(&freeReplyObject)> reply(static_cast<redisReply*>(parsed),
                                                                        freeReplyObject);
    return {reply->type == REDIS_REPLY_ERROR,
            reply->str != nullptr ? std::optional(std::string(reply->str, reply->len)) : std::nullopt,
            reply->integer};
  }

 private:
  void send_command(Command command) {
    std::vector<const char*> words;
    std::vector<std::size_t> lengths;
    for (const std::string_view word : command) {
      words.push_back(word.data());
      lengths.push_back(word.size());
    }
    char* formatted = nullptr;
    const auto bytes = redisFormatCommandArgv(&formatted, std::ssize(words), words.data(), lengths.data());
    if (bytes < 0) throw std::bad_alloc();
    const std::unique_ptr<char, decltype(&redisFreeCommand)> owner(formatted, redisFreeCommand);
    for (std::string_view rest(formatted, bytes); !rest.empty();) {
      wait_for(POLLOUT);
      rest.remove_prefix(
          bytes_moved(send(context_->fd, rest.data(), rest.size(), MSG_NOSIGNAL | MSG_DONTWAIT)));
    }
  }

  void wait_for(short event) const {
    pollfd socket{context_->fd, event, 0};
    while (true) {
      const auto left =
          std::chrono::ceil<std::chrono::milliseconds>(deadline_ - std::chrono::steady_clock::now());
      if (left.count() <= 0) fail(ErrorCode::storage, "it did not answer within {} ms", timeout_.count());
      if (poll(&socket, 1, static_cast<int>(left.count())) > 0) return;
    }
  }

  static std::size_t bytes_moved(ssize_t count) {
    if (count > 0) return count;
    fail(ErrorCode::storage, "{}",
         count == 0 ? "it closed the connection" : std::generic_category().message(errno));
  }

  std::chrono::milliseconds timeout_;
  std::chrono::steady_clock::time_point deadline_;
  std::unique_ptr<redisContext, decltype(&redisFree)> context_;
};

#else

struct RedisConnection {
  RedisConnection(const RedisAddress& /*address*/, std::chrono::milliseconds /*timeout*/) {}
  static Reply request(Command /*command*/) {
    fail(ErrorCode::storage, "this Kiln was built without hiredis");
  }
};

#endif

// Only misses and stores come here, so each has a connection of its own. None is left to go stale, or to be
// shared by threads or by the two sides of a fork.
class RedisBackend final : public RemoteBackend {
 public:
  RedisBackend(RedisAddress address, std::chrono::milliseconds timeout)
      : address_(std::move(address)),
        timeout_(timeout),
        name_(fmt::format("redis://{}:{}", address_.host, address_.port)) {}

  const std::string& name() const override { return name_; }

  bool has(Kind kind, const Key& key) override {
    return request({"EXISTS", name_for(kind, key)}, reads_).number != 0;
  }
  std::optional<std::string> get(Kind kind, const Key& key) override {
    return request({"GET", name_for(kind, key)}, reads_).text;
  }
  void put(Kind kind, const Key& key, std::string_view bundle) override {
    request({"SET", name_for(kind, key), bundle}, writes_);
  }

 private:
  // With the format in it, so that a fleet can be upgraded a machine at a time.
  static std::string name_for(Kind kind, const Key& key) {
    return fmt::format("kiln:{}:{}:{}", store_migrations().size(), name_of(kind), key.hex());
  }

  Reply log_in_and_request(Command command) const {
    RedisConnection connection(address_, timeout_);
    if (!address_.password.empty()) {
      const Reply login = address_.user.empty()
                              ? connection.request({"AUTH", address_.password})
                              : connection.request({"AUTH", address_.user, address_.password});
      // The server's own message may repeat the password.
      if (login.refused) fail(ErrorCode::storage, "it refused the password");
    }
    if (address_.database != 0 && connection.request({"SELECT", std::to_string(address_.database)}).refused) {
      fail(ErrorCode::storage, "it refused database {}", address_.database);
    }
    return connection.request(command);
  }

  Reply request(Command command, std::atomic<bool>& allowed) {
    if (!reads_ || !allowed) return {};
    Reply reply;
    try {
      reply = log_in_and_request(command);
    } catch (const Error& error) {
      if (!reads_.exchange(false)) return {};
      fail(ErrorCode::storage, "going on without the remote cache {}: {}", name_, error.what());
    }
    if (!reply.refused) return reply;
    if (!allowed.exchange(false)) return {};
    // Its first word is a code, such as NOAUTH, READONLY or OOM.
    const std::string words = reply.text.value_or("");
    fail(ErrorCode::storage, "going on without {}the remote cache {}: it refused {} with {}",
         &allowed == &writes_ ? "writing to " : "", name_, *command.begin(),
         printable(words.substr(0, words.find(' '))));
  }

  const RedisAddress address_;
  const std::chrono::milliseconds timeout_;
  const std::string name_;
  std::atomic<bool> reads_ = true, writes_ = true;
};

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

std::unique_ptr<RemoteBackend> redis_backend(RedisAddress address, std::chrono::milliseconds timeout) {
  return std::make_unique<RedisBackend>(std::move(address), timeout);
}

RedisAddress RedisAddress::parse(std::string_view url) {
  RedisAddress address;
  llvm::StringRef rest = llvm::StringRef(url).trim();
  require(!rest.consume_front("rediss://"), "and TLS is not supported");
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
