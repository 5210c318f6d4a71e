#include "core/number_format.h"

#include <algorithm>

#include "core/elements.h"
#include "core/format.h"

namespace kiln {

static_assert(std::ranges::all_of(kFormats, [](const FormatInfo& row) {
  return &row == kFormats + static_cast<int>(row.format) && 32 % row.bits == 0;
}));

Format format_named(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &FormatInfo::name);
  require<UnsupportedError>(found != std::end(kFormats), "This release of Kiln has no number format '{}'.", name);
  return found->format;
}

Format format_of(DType dtype) {
  const auto* found = std::ranges::find(kFormats, dtype, &FormatInfo::dtype);
  require<UnsupportedError>(found != std::end(kFormats), "No number format is held as {}.", dtype);
  return found->format;
}

void encode(Format format, const float* values, int64_t count, std::byte* to, int64_t first) {
  const FormatInfo row = info(format);
  to += row.bytes(first);
  if (row.bits >= 8) return write_elements(values, count, row.dtype, to, 1);
  std::fill_n(to, row.bytes(count), std::byte{});
  for (int64_t i = 0; i < count; ++i) {
    const unsigned bits = static_cast<int>(values[i]) & ((1 << row.bits) - 1);
    to[i * row.bits / 8] |= static_cast<std::byte>(bits << (i * row.bits % 8));
  }
}

float decode(Format format, const std::byte* from, int64_t position) {
  const FormatInfo row = info(format);
  from += position * row.bits / 8;
  float value = 0;
  if (row.bits >= 8) {
    read_elements(row.dtype, from, 1, 1, &value);
    return value;
  }
  const int bits = std::to_integer<int>(*from) >> (position * row.bits % 8) & ((1 << row.bits) - 1);
  return static_cast<float>(bits > row.max ? bits - (1 << row.bits) : bits);
}

}  // namespace kiln
