// Looks up the keys of a config.json.
#include "api/model/settings.h"

#include <llvm/ADT/StringRef.h>

#include <algorithm>

namespace kiln::model {

std::optional<JsonField> find_given(const JsonField& object, std::string_view key) {
  std::optional<JsonField> field = object.find(key);
  return field && !field->is_null() ? field : std::nullopt;
}

Settings::Settings(std::string_view json)
    : outer_(JsonField::parse(json)), inner_(find_given(outer_, "text_config")) {}

std::optional<std::pair<std::string_view, JsonField>> Settings::locate(Keys keys) const {
  for (const JsonField* object : {inner_ ? &*inner_ : &outer_, &outer_}) {
    for (const std::string_view key : keys) {
      if (const auto field = find_given(*object, key)) return {{key, *field}};
    }
  }
  return std::nullopt;
}

std::optional<JsonField> Settings::find(Keys keys) const {
  const auto found = locate(keys);
  return found ? std::optional(found->second) : std::nullopt;
}

std::optional<Dimension> Settings::find_size(Keys keys, std::int64_t least) const {
  const auto found = locate(keys);
  if (!found) return std::nullopt;
  const auto& [key, field] = *found;
  const std::int64_t value = field.integer();
  if (value < least || value > max_size) field.refuse("{} is not from {} to {}", value, least, max_size);
  return Dimension{key, value};
}

Dimension Settings::size(Keys keys) const {
  if (const auto found = find_size(keys)) return *found;
  inner_.value_or(outer_).refuse(
      "the key \"{}\" is missing; for an architecture with other keys, record a run with KILN_RECORD",
      *keys.begin());
}

std::int64_t Settings::size_or(Keys keys, std::int64_t otherwise, std::int64_t least) const {
  const std::optional<Dimension> found = find_size(keys, least);
  return found ? found->value : otherwise;
}

std::optional<double> Settings::find_positive(Keys keys) const {
  constexpr double most = 1e9;
  const std::optional<JsonField> field = find(keys);
  if (!field) return std::nullopt;
  const double number = field->number();
  if (number < 1 / most || number > most)
    field->refuse("{} is not from {:g} to {:g}", number, 1 / most, most);
  return number;
}

bool Settings::flag_or(Keys keys, bool otherwise) const {
  const std::optional<JsonField> field = find(keys);
  return field ? field->boolean() : otherwise;
}

std::string Settings::family() const {
  const std::optional<JsonField> field = find({"model_type"});
  return field ? llvm::StringRef(field->string()).trim().lower() : "";
}

bool Settings::is_one_of(Keys types) const {
  return std::find(types.begin(), types.end(), family()) != types.end();
}

}  // namespace kiln::model
