// The settings that tell one of an engine's kernels from another.
#include "jit/engines/knobs.h"

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {

Knobs::Knobs(std::span<const Knob> domains, std::initializer_list<Setting> settings) : domains_(domains) {
  for (const Knob& knob : domains) values_.push_back(knob.preset);
  for (const auto& [name, value] : settings) set(name, value);
}

std::size_t Knobs::index_of(std::string_view name) const {
  for (std::size_t i = 0; i < domains_.size(); ++i) {
    if (domains_[i].name == name) return i;
  }
  std::vector<std::string_view> known;
  for (const Knob& knob : domains_) known.push_back(knob.name);
  fail(ErrorCode::invalid_argument, "{} is not a knob of this engine{}", quote(name), suggest(name, known));
}

bool Knobs::has(std::string_view name) const {
  return std::any_of(domains_.begin(), domains_.end(), [&](const Knob& knob) { return knob.name == name; });
}

void Knobs::set(std::string_view name, int value) {
  const std::size_t index = index_of(name);
  const Knob& knob = domains_[index];
  if (value < knob.least || value > knob.most || value % knob.step != 0) {
    fail(ErrorCode::invalid_argument, "{} is {}, but it takes {} to {}{}", name, value, knob.least, knob.most,
         knob.step > 1 ? fmt::format(" in steps of {}", knob.step) : "");
  }
  values_[index] = value;
}

void Knobs::derive(std::string_view name, int value) {
  const std::size_t index = index_of(name);
  if (values_[index] == Knob::derived)
    values_[index] = std::clamp(value, domains_[index].least, domains_[index].most);
}

std::string Knobs::text() const {
  return join(domains_, ",",
              [&](const Knob& knob) { return fmt::format("{}={}", knob.name, (*this)[knob.name]); });
}

}  // namespace kiln
