// Looks up the keys of a config.json.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "api/model/config.h"
#include "jit/graph/json_field.h"

namespace kiln::model {

// The language model's keys: those under "text_config" first, then the outer ones. Null counts as absent.
class Settings {
 public:
  // The spellings of one key, the usual one first.
  using Keys = std::initializer_list<std::string_view>;

  // Products of two sizes stay far within 64 bits.
  static constexpr std::int64_t max_size = 1 << 30;

  explicit Settings(std::string_view json);

  std::optional<JsonField> find(Keys keys) const;
  // A whole number from `least` to max_size.
  std::optional<Dimension> find_size(Keys keys, std::int64_t least = 1) const;
  Dimension size(Keys keys) const;
  std::int64_t size_or(Keys keys, std::int64_t otherwise, std::int64_t least = 1) const;
  std::optional<double> find_positive(Keys keys) const;
  bool flag_or(Keys keys, bool otherwise) const;

  // The "model_type", for what a family's code decides and no key says.
  std::string family() const;
  bool is_one_of(Keys types) const;

 private:
  // With the spelling that it was found under.
  std::optional<std::pair<std::string_view, JsonField>> locate(Keys keys) const;

  JsonField outer_;
  std::optional<JsonField> inner_;
};

// The member, unless it is absent or null.
std::optional<JsonField> find_given(const JsonField& object, std::string_view key);

}  // namespace kiln::model
