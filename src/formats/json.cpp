#include "formats/json.h"

#include <cmath>
#include <utility>

#include "core/format.h"

namespace kiln {
namespace {

// Parsing copes with any depth, but copying and printing recurse.
void check_depth(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') quoted = !quoted;
    if (quoted) continue;
    if (letter == ']' || letter == '}') --depth;
    if (letter == '[' || letter == '{')
      require(++depth <= kMaxJsonDepth, "its JSON nests more than {} deep", kMaxJsonDepth);
  }
}

}  // namespace

void require_integer(const Json& json, int64_t least, uint64_t most) {
  constexpr double kExactWholes = 0x1p53;
  constexpr int kNumberOverflow = 406;  // the library's own code
  const auto holds = [&](auto whole) { return std::cmp_less_equal(least, whole) && std::cmp_less_equal(whole, most); };
  bool fits = true;
  if (const auto* real = json.get_ptr<const double*>()) {
    fits = std::abs(*real) <= kExactWholes && *real == std::trunc(*real) && holds(static_cast<int64_t>(*real));
  } else if (const auto* natural = json.get_ptr<const uint64_t*>()) {
    fits = holds(*natural);
  } else if (const auto* whole = json.get_ptr<const int64_t*>()) {
    fits = holds(*whole);
  }
  if (!fits) {
    throw Json::out_of_range::create(kNumberOverflow,
                                     message("{} is not an integer from {} to {}", json.dump(), least, most), &json);
  }
}

Json parse_json(std::string_view text) {
  check_depth(text);
  return Json::parse(text);
}

std::string write_json(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

double real_from_json(const Json& json) {
  if (json == "Infinity") return HUGE_VAL;
  if (json == "-Infinity") return -HUGE_VAL;
  return json == "NaN" ? std::nan("") : json.get<double>();
}

Json real_to_json(double real) {
  if (std::isnan(real)) return "NaN";
  if (std::isinf(real)) return real > 0 ? "Infinity" : "-Infinity";
  return real;
}

const Json::array_t& items_of(const Json& json) { return json.get_ref<const Json::array_t&>(); }

}  // namespace kiln
