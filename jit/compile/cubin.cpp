// Walks a cubin's ELF sections and the attribute records in them.
#include "jit/compile/cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>

namespace kiln {
namespace {

// The section ".nv.info.ENTRY" is a run of these, each followed by `value` bytes if it has a payload.
struct Record {
  static constexpr std::uint8_t with_payload = 4;
  static constexpr std::uint8_t parameter = 0x17;

  std::uint8_t format;
  std::uint8_t attribute;
  std::uint16_t value;
};

struct ParameterPayload {
  static constexpr int size_shift = 18;

  std::uint32_t index;
  std::uint16_t ordinal;
  std::uint16_t offset;
  std::uint32_t flags_and_size;
};

// Cut short where it would pass the end.
std::string_view slice(std::string_view bytes, std::uint64_t offset, std::uint64_t size) {
  return bytes.substr(std::min<std::uint64_t>(offset, bytes.size()), size);
}

template <class T>
std::optional<T> read(std::string_view bytes, std::uint64_t offset = 0) {
  bytes = slice(bytes, offset, sizeof(T));
  if (bytes.size() != sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

// Empty if there is none.
std::string_view find_section(std::string_view elf, const std::string& name) {
  const auto file = read<Elf64_Ehdr>(elf);
  if (!file || !elf.starts_with(ELFMAG) || file->e_ident[EI_CLASS] != ELFCLASS64) return {};
  const std::string_view headers = slice(elf, file->e_shoff, file->e_shnum * sizeof(Elf64_Shdr));
  const auto names = read<Elf64_Shdr>(headers, file->e_shstrndx * sizeof(Elf64_Shdr));
  if (!names) return {};
  const std::string_view name_table = slice(elf, names->sh_offset, names->sh_size);
  const std::string terminated = name + '\0';
  for (std::size_t at = 0; const auto section = read<Elf64_Shdr>(headers, at); at += sizeof(Elf64_Shdr)) {
    if (slice(name_table, section->sh_name, terminated.size()) == terminated) {
      return slice(elf, section->sh_offset, section->sh_size);
    }
  }
  return {};
}

}  // namespace

std::optional<std::vector<int>> parameter_sizes(std::string_view cubin, std::string_view entry) {
  const std::string_view records = find_section(cubin, ".nv.info." + std::string(entry));
  std::map<std::size_t, int> by_ordinal;
  for (std::size_t at = 0; at != records.size();) {
    const auto record = read<Record>(records, at);
    if (!record || record->format == 0 || record->format > Record::with_payload) return std::nullopt;
    at += sizeof(Record);
    if (record->format != Record::with_payload) continue;
    if (record->attribute == Record::parameter) {
      const auto payload = read<ParameterPayload>(records, at);
      if (!payload || record->value != sizeof(ParameterPayload)) return std::nullopt;
      by_ordinal[payload->ordinal] = payload->flags_and_size >> ParameterPayload::size_shift;
    }
    at += record->value;
  }

  std::vector<int> sizes;
  for (const auto& [ordinal, size] : by_ordinal) {
    if (ordinal != sizes.size()) return std::nullopt;
    sizes.push_back(size);
  }
  if (sizes.empty()) return std::nullopt;
  return sizes;
}

}  // namespace kiln
