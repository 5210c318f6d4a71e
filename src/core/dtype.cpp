#include "kiln/dtype.h"

#include "core/format.h"

namespace kiln {
namespace {

struct Description {
  std::string_view name;
  int64_t bytes;
};

constexpr Description kDTypes[] = {{"bool", 1},  {"uint8", 1},   {"int8", 1},     {"int16", 2},   {"int32", 4},
                                   {"int64", 8}, {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8}};

}  // namespace

int64_t size_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].bytes; }

std::string_view name_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }

DType dtype_named(std::string_view name) {
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  fail<UnsupportedError>("Kiln has no dtype '{}'.", name);
}

}  // namespace kiln
