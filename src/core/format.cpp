#define FMT_HEADER_ONLY
#include "core/format.h"

#include <fmt/format.h>

namespace kiln {

std::string detail::format_erased(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text.append(i > 0 ? separator : "").append(parts[i]);
  return text;
}

}  // namespace kiln
