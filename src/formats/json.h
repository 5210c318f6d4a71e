#pragma once

#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>

#include "formats/json_fwd.h"

namespace kiln {

/// Throws Json::exception for a number that is not whole or not in the range.
void require_integer(const Json& json, int64_t least, uint64_t most);

/// The library would cast any number to an integer, which changes one that does not fit or is undefined.
template <class T, class>
struct JsonConversion : nlohmann::adl_serializer<T> {};

template <class T>
struct JsonConversion<T, std::enable_if_t<std::is_integral_v<T> && !std::is_same_v<T, bool>>>
    : nlohmann::adl_serializer<T> {
  static void from_json(const auto& json, T& value) {
    require_integer(json, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
    nlohmann::from_json(json, value);
  }
};

constexpr int kMaxJsonDepth = 200;
constexpr int64_t kMaxJsonBytes = int64_t{1} << 30;

/// Throws Json::exception for bad text, and Error past the limit of nesting.
Json parse_json(std::string_view text);

/// Never throws: bytes that are not UTF-8 become U+FFFD.
std::string write_json(const Json& json);

/// A number, or "Infinity", "-Infinity" or "NaN", for which JSON has none.
double real_from_json(const Json& json);
Json real_to_json(double real);

/// Throws Json::exception unless it is an array, since anything else would iterate as one element.
const Json::array_t& items_of(const Json& json);

}  // namespace kiln
