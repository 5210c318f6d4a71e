#include "narrow_layers.h"

#include <cmath>

#include "core/elements.h"
#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::testing {

Value numbers_of(Case& test, Format format, Sizes shape) {
  const FormatInfo row = info(format);
  std::vector<float> values(element_count(shape));
  for (float& value : values) {
    const int64_t end = test.coin() ? test.pick({row.min, row.max}) : test.pick(row.min, row.max);
    value = static_cast<float>(row.is_integer() ? end : test.pick(-3, 3));
  }
  if (format == Format::Int8 && test.coin()) {
    const int64_t taps = std::ssize(values) / shape[0] / shape[1];
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (i / taps % shape[1] % 2 == 1)
        values[i] = std::clamp(values[i], -128 - values[i - taps], 128 - values[i - taps]);
    }
  }
  shape.back() /= row.per_element();
  const Tensor stored = Tensor::empty(row.dtype, shape);
  encode(format, values.data(), std::ssize(values), stored.bytes(), 0);
  return constant(test.graph, stored);
}

Tensor powers_of_two(Case& test, const Sizes& shape, const Sizes& exponents, DType dtype) {
  std::vector<double> values(element_count(shape));
  for (double& value : values) value = std::ldexp(1.0, static_cast<int>(test.pick(exponents)));
  return tensor_of(dtype, shape, values);
}

Value quantized(Case& test, Op op, int form, Value x, const Sizes& shape, const Attributes& attributes) {
  const Format format = form == 0 ? Format::BFloat16 : Format::Int8;
  Sizes one_each(shape.size(), 1);
  one_each[0] = shape[0];
  const Tensor factors = powers_of_two(test, one_each, {-3, -2});
  std::optional<Value> scales;
  if (form > 0) scales = constant(test.graph, factors);
  if (form == 2) {
    const int axis = x.axis(op == Op::Conv ? 1 : -1);
    const Tensor steps = powers_of_two(test, {x.size(axis).constant()}, test.coin() ? Sizes{-1, 3, 5, 7} : Sizes{6});
    std::tie(x, scales) = rounded_to_bytes(x, steps, axis, test.pick({0, 1, 77, 128, 255}), factors);
  }
  const Value weights = dequantize(numbers_of(test, format, shape), format, scales);
  return test.graph.add(op, {x, op == Op::Conv ? weights : transpose(weights)}, attributes);
}

Attributes random_window(Case& test, int64_t groups) {
  const Window window{{test.pick(1, 2), test.pick(1, 2)},
                      {test.pick({1, 1, 2}), 1},
                      {test.pick(0, 2), test.pick(0, 1)},
                      {test.pick(0, 1), test.pick(0, 2)}};
  return attributes_of(window).with("groups", groups);
}

}  // namespace kiln::testing
