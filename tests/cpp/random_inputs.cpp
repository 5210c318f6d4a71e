#include "random_inputs.h"
#include <cmath>
#include "core/elements.h"

namespace kiln::testing {

DType any_dtype(Case& test) {
  constexpr DType kDTypes[] = {DType::Float32, DType::Float32, DType::Float32, DType::Float64, DType::Int64,
                               DType::Int32,   DType::Int8,    DType::UInt8,   DType::Bool};
  return kDTypes[test.pick(0, std::ssize(kDTypes) - 1)];
}

Tensor awkward_numbers(Case& test, const Sizes& shape, DType dtype) {
  const int64_t spread = test.pick({2, 100, 1'000'000'000});
  const int64_t rarity = is_floating(dtype) ? test.pick({0, 0, 8, 3000}) : 0;
  constexpr double kSpecial[] = {NAN, -NAN, HUGE_VAL, -HUGE_VAL, -0.0};
  std::vector<double> values(element_count(shape));
  for (double& value : values) {
    const bool is_special = rarity > 0 && test.pick(1, rarity) == 1;
    value = is_special ? kSpecial[test.pick(0, 4)] : static_cast<double>(test.pick(-spread, spread));
  }
  return tensor_of(dtype, shape, values);
}

Sizes some_shape(Case& test) {
  Sizes shape(test.pick(1, 4));
  for (int64_t& size : shape) size = test.pick({1, 2, 3, 5});
  shape[test.pick(0, std::ssize(shape) - 1)] = test.pick({1, 7, 67, 300});
  return shape;
}

Value any_array(Case& test, const Sizes& shape, DType dtype) {
  const Value x = test.scrambled_input(shape);
  return dtype == DType::UInt8 ? cast(abs(x), dtype) : cast(x, dtype);
}

Value random_indices(Case& test, const Sizes& shape, int64_t least, int64_t most) {
  Sizes values(element_count(shape));
  for (int64_t& value : values) value = test.pick(least, most);
  return test.input(tensor_of(DType::Int64, shape, values));
}

}  // namespace kiln::testing
