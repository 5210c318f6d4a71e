// The expansion is matrix products, which every target runs well.
#include "ir/fourier.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "ir/builder.h"

namespace kiln {
namespace {

// Up to here one product beats two smaller ones with the passes between them.
constexpr int64_t kLongestDirect = 512;

// exp(sign 2 pi i turns / period). The turns are reduced exactly before they become an angle.
Complex roots_of_unity(Value turns, const Dim& period, int64_t sign, DType dtype) {
  turns = binary(Op::Rem, turns, period);
  const Value angles = cast(turns, DType::Float64) * (2 * std::numbers::pi * static_cast<double>(sign)) / period;
  const Value sines = where(equal(binary(Op::Rem, turns * 2, period), 0), 0, unary(Op::Sin, angles));
  return {cast(unary(Op::Cos, angles), dtype), cast(sines, dtype)};
}

Complex table_of_roots(Value like, const Dim& rows, const Dim& columns, const Dim& period, int64_t sign) {
  return roots_of_unity(unsqueeze(iota(like.graph(), rows), 1) * iota(like.graph(), columns), period, sign,
                        like.dtype());
}

Value with_last_axes(Value x, int replaced, const Shape& sizes) {
  Shape shape = x.shape().without_last(replaced);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  return reshape(x, shape);
}

// The roots are not weights, and a spectrum's quiet bins would drown in their rounding.
Value exact_product(Value x, Value roots) {
  const Value y = x.graph().add(Op::MatMul, {x.rank() == 1 ? unsqueeze(x, 0) : x, roots}, {{"exact", flag(true)}});
  return x.rank() == 1 ? squeeze(y, {0}) : y;
}

Value extended(Value x, const Dim& size) {
  Shape after(x.rank(), 0);
  after.back() = size - x.size(-1);
  return pad(x, Shape(x.rank(), 0), after, 0);
}

Complex transform(const Complex& z, const Dim& size, const Dim& bins, int64_t sign);

// Bluestein's algorithm: a convolution with a chirp, by transforms whose length is a power of two.
Complex chirp_transform(const Complex& z, int64_t size, const Dim& bins, int64_t sign) {
  const auto length = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * size - 1)));
  const auto chirp = [&](Value at, int64_t direction) {
    return roots_of_unity(at * at, 2 * size, direction, z.real.dtype());
  };
  const auto counting = [&](const Dim& count) { return iota(z.real.graph(), count); };
  const Complex filter = chirp(minimum(counting(length), Dim(length) - counting(length)), -sign);
  const Complex spectrum = times(transform(times(z, chirp(counting(z.real.size(-1)), sign)), length, length, -1),
                                 transform(filter, length, length, -1).map([&](Value x) { return x / Dim(length); }));
  Complex result = times(transform(spectrum, length, bins, 1), chirp(counting(bins), sign));
  if (!z.imaginary)
    result.imaginary = where(equal(binary(Op::Rem, counting(bins) * 2, Dim(size)), 0), 0, *result.imaginary);
  return result;
}

// Along the last axis. A long one is split as Cooley and Tukey do.
Complex transform(const Complex& z, const Dim& size, const Dim& bins, int64_t sign) {
  if (!size.is_constant() || size.constant() <= kLongestDirect)
    return multiply(z, table_of_roots(z.real, z.real.size(-1), bins, size, sign), exact_product);
  int64_t rows = std::llround(std::sqrt(size.constant()));
  while (size.constant() % rows != 0) --rows;
  if (rows == 1) return chirp_transform(z, size.constant(), bins, sign);
  const int64_t columns = size.constant() / rows;
  const auto turned = [](Value x) { return transpose(x); };
  Complex grid = z.map([&](Value x) { return turned(with_last_axes(extended(x, size), 1, {rows, columns})); });
  grid = times(transform(grid, rows, rows, sign), table_of_roots(z.real, columns, rows, size, sign));
  grid = transform(grid.map(turned), columns, columns, sign);
  return grid.map([&](Value x) { return slice(with_last_axes(turned(x), 2, {size}), -1, 0, bins); });
}

}  // namespace

Value Complex::imaginary_or_zero() const {
  return imaginary ? broadcast(*imaginary, real.shape()) : full_like(real, 0);
}

Complex multiply(const Complex& a, const Complex& b, Value (*product)(Value, Value)) {
  Complex result{product(a.real, b.real)};
  if (a.imaginary && b.imaginary) {
    return {result.real - product(*a.imaginary, *b.imaginary),
            product(a.real, *b.imaginary) + product(*a.imaginary, b.real)};
  }
  if (a.imaginary || b.imaginary)
    result.imaginary = product(a.imaginary.value_or(a.real), b.imaginary.value_or(b.real));
  return result;
}

Complex times(const Complex& a, const Complex& b) {
  return multiply(a, b, [](Value x, Value y) { return x * y; });
}

Complex fourier(const Complex& z, int64_t axis, const Dim& size, const Dim& bins, int64_t sign, bool only_real) {
  std::vector operands{z.real};
  if (z.imaginary) operands.push_back(z.imaginary_or_zero());
  return parts_of(z.real.graph().add(Op::Fourier, operands,
                                     {{"axis", int64_t{z.real.axis(axis)}},
                                      {"size", size},
                                      {"bins", bins},
                                      {"sign", sign},
                                      {"real", flag(only_real)}}));
}

Complex parts_of(Value stack) {
  const auto part = [&](int64_t index) { return squeeze(slice(stack, 0, index, 1), {0}); };
  return {part(0), stack.size(0) == 2 ? std::optional(part(1)) : std::nullopt};
}

Type rules::fourier(const Signature& node) {
  const Dim& size = node.attributes.dim("size");
  const int64_t sign = node.attributes.integer("sign");
  Type result{common_floating_dtype(node), node[0].shape};
  expect_shape(node.operands.back()->shape, result.shape);
  Dim& length = result.shape[axis_of(node)];
  expect(!size.is_real() && may_be_at_most(1, size) && may_be_at_most(size, kMaxElements) &&
             may_be_at_most(length, size) && may_be_at_most(node.attributes.dim("bins"), size),
         "the size is {}", size);
  expect(sign == 1 || sign == -1, "the sign is {}", sign);
  length = node.attributes.dim("bins");
  result.shape.insert(result.shape.begin(), node.attributes.flag("real") ? 1 : 2);
  return result;
}

Value expansions::fourier(std::span<const Value> operands, const Attributes& attributes) {
  const auto swapped = [&](Value x) { return transpose(x, attributes.integer("axis"), -1); };
  const Complex z{operands[0], operands.size() == 2 ? std::optional(operands[1]) : std::nullopt};
  const Complex result = transform(z.map([&](Value x) { return swapped(widened(x)); }), attributes.dim("size"),
                                   attributes.dim("bins"), attributes.integer("sign"))
                             .map([&](Value x) { return unsqueeze(cast(swapped(x), operands[0].dtype()), 0); });
  return attributes.flag("real") ? result.real : concat({result.real, result.imaginary.value()}, 0);
}

}  // namespace kiln
