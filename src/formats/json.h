#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace kiln {

using Json = nlohmann::json;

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
