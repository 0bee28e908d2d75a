// Strict reading of a JSON document, with errors that say where.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jit/support/fail.h"
#include "kiln/dtype.h"

namespace kiln {

inline constexpr std::size_t max_json_bytes = 1 << 20;
inline constexpr int max_json_depth = 16;

// A value in a document, and the place that errors name: `ops[1] (add): in[0]`. They are invalid_graph.
class JsonField {
 public:
  // Refuses a key that occurs twice in one object, and text past the limits.
  static JsonField parse(std::string_view text);

  JsonField named(std::string place) const { return {value_, std::move(place)}; }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> rule, Args&&... args) const {
    fail(ErrorCode::invalid_graph, "{}", below(fmt::format(rule, std::forward<Args>(args)...)));
  }
  [[noreturn]] void refuse_type(std::string_view expected) const;

  // Puts this place in front of what `step` throws, instead of the `subject` that it may start with. An error
  // that starts with this place already is left as it is.
  template <class Step>
  auto attempt(Step step, std::string_view subject = {}) const {
    try {
      return step();
    } catch (const Error& error) {
      std::string_view message = error.what();
      if (message.starts_with(below(""))) throw;
      if (message.starts_with(fmt::format("{}: ", subject))) message.remove_prefix(subject.size() + 2);
      refuse("{}", message);
    }
  }

  bool is_null() const;
  bool is_number() const;
  bool is_string() const;

  // Each refuses a value of another type.
  bool boolean() const;
  double number() const;
  std::int64_t integer() const;
  int small_integer() const;
  const std::string& string() const;
  std::size_t choice(const std::vector<std::string_view>& names) const;
  DType dtype() const;
  std::vector<JsonField> items() const;
  std::vector<std::int64_t> integers() const;
  std::vector<std::pair<std::string, JsonField>> members() const;

  void read(bool& flag) const { flag = boolean(); }
  void read(int& number) const { number = small_integer(); }
  void read(std::int64_t& number) const { number = integer(); }
  void read(DType& type) const { type = dtype(); }
  void read(std::vector<std::int64_t>& list) const { list = integers(); }
  void read(std::vector<int>& list) const {
    for (const JsonField& item : items()) list.push_back(item.small_integer());
  }

  void allow_keys(const std::vector<std::string_view>& keys) const;
  std::optional<JsonField> find(std::string_view key) const;
  JsonField at(std::string_view key) const;
  // False if the key is absent.
  bool flag(std::string_view key) const;

 private:
  using Pointer = std::shared_ptr<const nlohmann::ordered_json>;  // shares the whole document
  JsonField(Pointer value, std::string place) : value_(std::move(value)), place_(std::move(place)) {}
  std::string below(std::string_view part) const;

  Pointer value_;
  std::string place_;
};

}  // namespace kiln
