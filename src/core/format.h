#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#if __has_include(<fmt/base.h>)
#include <fmt/base.h>
#else
#include <fmt/core.h>
#endif

#include "kiln/dtype.h"
#include "kiln/error.h"

namespace kiln {

inline std::string to_text(DType dtype) { return std::string(name_of(dtype)); }
inline std::string to_text(int64_t number) { return std::to_string(number); }

template <class T>
std::string to_text(const std::vector<T>& items) {
  std::string text = "[";
  for (size_t i = 0; i < items.size(); ++i) text += (i > 0 ? ", " : "") + to_text(items[i]);
  return text + "]";
}

std::string join(const std::vector<std::string>& parts, std::string_view separator);

namespace detail {

template <class T>
auto printable(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    return std::string_view(value);
  } else {
    return to_text(value);
  }
}

template <class... Args>
using Pattern = fmt::format_string<decltype(printable(std::declval<const Args&>()))...>;

// Out of line, so that only one translation unit compiles the formatting library.
std::string format_erased(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string format_printable(fmt::string_view pattern, const Args&... arguments) {
  return format_erased(pattern, fmt::make_format_args(arguments...));
}

}  // namespace detail

/// Like fmt::format, and also prints whatever has a `to_text`.
template <class... Args>
std::string message(detail::Pattern<Args...> pattern, const Args&... arguments) {
  return detail::format_printable(pattern.get(), detail::printable(arguments)...);
}

template <class E = Error, class... Args>
[[noreturn]] void fail(detail::Pattern<Args...> pattern, const Args&... arguments) {
  throw E(detail::format_printable(pattern.get(), detail::printable(arguments)...));
}

template <class E = Error, class... Args>
void require(bool condition, detail::Pattern<Args...> pattern, const Args&... arguments) {
  if (!condition) [[unlikely]] {
    fail<E, Args...>(pattern, arguments...);
  }
}

}  // namespace kiln
