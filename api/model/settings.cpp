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

std::optional<JsonField> Settings::find(Keys keys) const {
  for (const std::string_view key : keys) {
    if (auto field = inner_ ? find_given(*inner_, key) : std::nullopt) return field;
    if (auto field = find_given(outer_, key)) return field;
  }
  return std::nullopt;
}

std::optional<Dimension> Settings::find_size(Keys keys, std::int64_t least) const {
  for (const std::string_view key : keys) {
    const std::optional<JsonField> field = find({key});
    if (!field) continue;
    const std::int64_t value = field->integer();
    if (value < least || value > max_size) field->refuse("{} is not from {} to {}", value, least, max_size);
    return Dimension{key, value};
  }
  return std::nullopt;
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

std::string Settings::text(Keys keys) const {
  const std::optional<JsonField> field = find(keys);
  return field ? field->string() : "";
}

std::string Settings::family() const { return llvm::StringRef(text({"model_type"})).trim().lower(); }

bool Settings::is_one_of(Keys types) const {
  return std::find(types.begin(), types.end(), family()) != types.end();
}

}  // namespace kiln::model
