#include "formats/json.h"

#include <gtest/gtest.h>

namespace kiln {
namespace {

TEST(Json, ANumberBecomesAnIntegerOnlyIfItFits) {
  EXPECT_EQ(parse_json("[-3, 2.0, 9223372036854775807]").get<std::vector<int64_t>>(),
            (std::vector<int64_t>{-3, 2, INT64_MAX}));
  for (const char* text : {"1e100", "-1e100", "1.5", "9223372036854775808"}) {
    EXPECT_THROW(parse_json(text).get<int64_t>(), Json::exception) << text;
    EXPECT_THROW(Json::array({parse_json(text)}).get<std::vector<int64_t>>(), Json::exception) << text;
  }
  EXPECT_THROW(parse_json("4294967297").get<int>(), Json::exception);
  EXPECT_THROW(parse_json("-1").get<size_t>(), Json::exception);
}

}  // namespace
}  // namespace kiln
