// Strict reading of a JSON document. This is the library's only file that includes the JSON parser.
#include "jit/graph/json_field.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "jit/graph/graph_def.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Json = nlohmann::ordered_json;

std::string excerpt(std::string_view text) {
  constexpr std::size_t most = max_name_bytes;
  return text.size() <= most ? std::string(text) : std::string(text.substr(0, most)) + "...";
}

// Follows the parser, to refuse what it would drop in silence or take quadratic time over.
class Watcher {
 public:
  bool operator()(int /*depth*/, Json::parse_event_t event, const Json& parsed) {
    using Event = Json::parse_event_t;
    if (event == Event::object_end || event == Event::array_end) {
      open_.pop_back();
    } else if (event == Event::key) {
      Container& object = open_.back();
      const auto [key, is_new] = object.keys.insert(parsed.get<std::string>());
      if (!is_new) refuse(fmt::format("the key {} occurs twice", quote(excerpt(*key))));
      object.key = excerpt(*key);
    } else if (!open_.empty()) {
      Container& parent = open_.back();
      const bool is_list_of_scalars = event == Event::value && parent.keys.empty();
      const std::int64_t most = is_list_of_scalars ? max_dim_combinations : max_ops;
      if (++parent.count > most) refuse(fmt::format("there are more than the limit of {} entries", most));
    }
    if (event == Event::object_start || event == Event::array_start) {
      if (open_.size() == max_json_depth)
        refuse(fmt::format("the nesting is deeper than the limit of {}", max_json_depth));
      if (++containers_ > max_containers) {
        fail(ErrorCode::invalid_graph, "there are more than the limit of {} lists and objects",
             max_containers);
      }
      open_.emplace_back();
    }
    return true;
  }

 private:
  // An op takes at most four, so no valid graph comes near.
  static constexpr int max_containers = 8 * max_ops;

  struct Container {
    std::set<std::string> keys;
    std::string key;  // the latest
    std::int64_t count = 0;
  };

  [[noreturn]] void refuse(std::string_view rule) const {
    std::string place;
    for (auto outer = open_.begin(); outer + 1 != open_.end(); ++outer) {
      place += outer->keys.empty() ? fmt::format("[{}]", outer->count - 1)
                                   : (place.empty() ? "" : ": ") + printable(outer->key);
    }
    fail(ErrorCode::invalid_graph, "{}{}{}", place, place.empty() ? "" : ": ", rule);
  }

  std::vector<Container> open_;
  int containers_ = 0;
};

}  // namespace

JsonField JsonField::parse(std::string_view text) {
  if (text.size() > max_json_bytes) fail(ErrorCode::invalid_graph, "the text is over the limit of 1 MiB");
  // The parser would take a NUL for the end of the text.
  if (const std::size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail(ErrorCode::invalid_graph, "not JSON in UTF-8: byte {} is NUL, as in UTF-16 or a binary file",
         nul + 1);
  }
  try {
    return {std::make_shared<Json>(Json::parse(text, Watcher())), ""};
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.parse_error.101] parse error at ..."
    fail(ErrorCode::invalid_graph, "not JSON in UTF-8: {}",
         printable(excerpt(message.substr(message.find(' ') + 1))));
  }
}

std::string JsonField::below(std::string_view part) const {
  return place_.empty() ? std::string(part) : fmt::format("{}: {}", place_, part);
}

void JsonField::refuse_type(std::string_view expected) const {
  if (value_->is_structured())
    refuse("expected {}, but found {}", expected, value_->is_array() ? "a list" : "an object");
  refuse("expected {}, but found {}", expected, printable(excerpt(value_->dump())));
}

bool JsonField::is_null() const { return value_->is_null(); }
bool JsonField::is_number() const { return value_->is_number(); }
bool JsonField::is_string() const { return value_->is_string(); }

bool JsonField::boolean() const {
  if (!value_->is_boolean()) refuse_type("true or false");
  return value_->get<bool>();
}

double JsonField::number() const {
  if (!is_number()) refuse_type("a number");
  return value_->get<double>();
}

// 4096.0 is what a script that divides writes. A double holds every whole number below 2^53 exactly.
std::int64_t JsonField::integer() const {
  if (!is_number() || std::trunc(number()) != number()) refuse_type("a whole number");
  if (std::abs(number()) >= 0x1p53) refuse("{} is out of range", value_->dump());
  return static_cast<std::int64_t>(number());
}

int JsonField::small_integer() const {
  if (std::abs(integer()) > std::numeric_limits<int>::max()) refuse("{} is out of range", integer());
  return static_cast<int>(integer());
}

const std::string& JsonField::string() const {
  if (!is_string()) refuse_type("a string");
  return value_->get_ref<const std::string&>();
}

std::size_t JsonField::choice(const std::vector<std::string_view>& names) const {
  if (!is_string()) refuse_type("one of " + join(names, ", ", quote));
  const auto found = std::find(names.begin(), names.end(), string());
  if (found == names.end()) refuse("{} is unknown{}", quote(excerpt(string())), suggest(string(), names));
  return found - names.begin();
}

DType JsonField::dtype() const {
  return attempt([&] { return parse_dtype(string()); });
}

std::vector<JsonField> JsonField::items() const {
  if (!value_->is_array()) refuse_type("a list");
  std::vector<JsonField> fields;
  for (const Json& item : *value_)
    fields.push_back({Pointer(value_, &item), fmt::format("{}[{}]", place_, fields.size())});
  return fields;
}

std::vector<std::int64_t> JsonField::integers() const {
  std::vector<std::int64_t> numbers;
  for (const JsonField& item : items()) numbers.push_back(item.integer());
  return numbers;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  if (!value_->is_object()) refuse_type("an object");
  std::vector<std::pair<std::string, JsonField>> fields;
  for (const auto& [key, member] : value_->get_ref<const Json::object_t&>()) {
    fields.emplace_back(key, JsonField(Pointer(value_, &member), below(printable(excerpt(key)))));
  }
  return fields;
}

void JsonField::allow_keys(const std::vector<std::string_view>& keys) const {
  for (const auto& [key, member] : members()) {
    if (std::find(keys.begin(), keys.end(), key) != keys.end()) continue;
    refuse("unknown key {}{}", quote(excerpt(key)), suggest(key, keys));
  }
}

std::optional<JsonField> JsonField::find(std::string_view key) const {
  if (!value_->is_object()) refuse_type("an object");
  const auto found = value_->find(std::string(key));
  if (found == value_->end()) return std::nullopt;
  return JsonField(Pointer(value_, &*found), below(key));
}

JsonField JsonField::at(std::string_view key) const {
  std::optional<JsonField> field = find(key);
  if (!field) refuse("the key \"{}\" is missing", key);
  return std::move(*field);
}

bool JsonField::flag(std::string_view key) const {
  const std::optional<JsonField> field = find(key);
  return field && field->boolean();
}

}  // namespace kiln
