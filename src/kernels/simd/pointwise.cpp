#include "kernels/simd/functions.h"

namespace kiln::kernels::KILN_ISA {
namespace {

KILN_INLINE Vec truth(Ints mask) { return from_bits(mask & bits_of(splat(1))); }

KILN_INLINE Vec power(Vec base, Vec exponent) {
  for (int i = 0; i < kLanes; ++i) base[i] = __builtin_powf(base[i], exponent[i]);
  return base;
}

template <Arithmetic kOperation>
KILN_INLINE Vec apply(Vec a, Vec b, Vec c) {
  switch (kOperation) {
    case Arithmetic::Add: return a + b;
    case Arithmetic::Sub: return a - b;
    case Arithmetic::Mul: return a * b;
    case Arithmetic::Div: return a / b;
    case Arithmetic::MulAdd: return a * b + c;
    case Arithmetic::Maximum: return maximum(a, b);
    case Arithmetic::Minimum: return minimum(a, b);
    case Arithmetic::Clamp: return clamp(a, b, c);
    case Arithmetic::Equal: return truth(a == b);
    case Arithmetic::NotEqual: return truth(a != b);
    case Arithmetic::Less: return truth(a < b);
    case Arithmetic::LessEqual: return truth(a <= b);
    case Arithmetic::Where: return a != 0.0F ? b : c;
    case Arithmetic::Neg: return -a;
    case Arithmetic::Abs: return magnitude(a);
    case Arithmetic::Sqrt: return square_root(a);
    case Arithmetic::Rsqrt: return 1.0F / square_root(a);
    case Arithmetic::Exp: return exponential(a);
    case Arithmetic::Erf: return error_function(a);
    case Arithmetic::Tanh: return hyperbolic_tangent(a);
    case Arithmetic::Sigmoid: return sigmoid(a);
    case Arithmetic::Silu: return silu(a);
    case Arithmetic::Gelu: return gelu(a);
    case Arithmetic::GeluTanh: return gelu_tanh(a);
    case Arithmetic::HardSwish: return hardswish(a);
    case Arithmetic::SiluSlope: return silu_slope(a);
    case Arithmetic::GeluSlope: return gelu_slope(a);
    case Arithmetic::Log: return each_lane(a, [](float x) { return __builtin_logf(x); });
    case Arithmetic::Log1p: return each_lane(a, [](float x) { return __builtin_log1pf(x); });
    case Arithmetic::Sin: return each_lane(a, [](float x) { return __builtin_sinf(x); });
    case Arithmetic::Cos: return each_lane(a, [](float x) { return __builtin_cosf(x); });
    case Arithmetic::Pow: return power(a, b);
    case Arithmetic::Floor: return each_lane(a, [](float x) { return __builtin_floorf(x); });
    case Arithmetic::Round: return each_lane(a, [](float x) { return __builtin_nearbyintf(x); });
    case Arithmetic::Trunc: return each_lane(a, [](float x) { return __builtin_truncf(x); });
  }
  return a;
}

// The compiler drops the loads of operands that the operation ignores.
template <Arithmetic kOperation>
[[gnu::flatten]] void map_streams(const Stream* operands, float* y, int64_t count) {
  const Stream a = operands[0];
  const Stream b = operands[1];
  const Stream c = operands[2];
  for_each_vector(count, [&](int64_t i, Part part) {
    part.store(y + i, apply<kOperation>(part.load(a.first + i * a.step), part.load(b.first + i * b.step),
                                        part.load(c.first + i * c.step)));
  });
}

template <int kIndex = 0>
void add_arithmetic(Microkernels& table) {
  table.arithmetic[kIndex] = map_streams<static_cast<Arithmetic>(kIndex)>;
  if constexpr (kIndex + 1 < kArithmeticCount) add_arithmetic<kIndex + 1>(table);
}

template <Arithmetic kOperation>
[[gnu::flatten]] void map_in_place(float* values, int64_t count) {
  for_each_vector(count, [&](int64_t i, Part part) {
    part.store(values + i, apply<kOperation>(part.load(values + i), Vec{}, Vec{}));
  });
}

// Sums every `stride`th vector in four chains, which hides latency and shortens the path of rounding errors.
KILN_INLINE Vec sum_vectors(const float* first, int64_t count, int64_t stride, Part part) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    KILN_UNROLL
    for (int chain = 0; chain < 4; ++chain) sums[chain] += part.load(first + (i + chain) * stride);
  }
  for (; i < count; ++i) sums[0] += part.load(first + i * stride);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void add_row_sums(const float* block, int64_t rows, int64_t columns, double* totals, int64_t totals_step) {
  const int64_t whole = columns / kLanes;
  for (int64_t row = 0; row < rows; ++row, block += columns) {
    const Vec rest = Part(columns % kLanes).load(block + whole * kLanes);
    totals[row * totals_step] += sum_of_lanes(sum_vectors(block, whole, kLanes, Part(kLanes)) + rest);
  }
}

void add_column_sums(const float* block, int64_t rows, int64_t columns, double* totals) {
  using Doubles = double __attribute__((vector_size(kLanes * 8), aligned(8), may_alias));
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    const Vec sums = sum_vectors(block + column, rows, columns, Part(kLanes));
    *reinterpret_cast<Doubles*>(totals + column) += __builtin_convertvector(sums, Doubles);
  }
  if (column == columns) return;
  const Vec sums = sum_vectors(block + column, rows, columns, Part(columns - column));
  for (int i = 0; column + i < columns; ++i) totals[column + i] += sums[i];
}

}  // namespace

void activate(Activation activation, float* values, int64_t count) {
  switch (activation) {
    case Activation::Sigmoid: return map_in_place<Arithmetic::Sigmoid>(values, count);
    case Activation::Silu: return map_in_place<Arithmetic::Silu>(values, count);
    case Activation::Gelu: return map_in_place<Arithmetic::Gelu>(values, count);
    case Activation::GeluTanh: return map_in_place<Arithmetic::GeluTanh>(values, count);
    case Activation::HardSwish: return map_in_place<Arithmetic::HardSwish>(values, count);
    default: return;
  }
}

void add_pointwise_kernels(Microkernels& table) {
  add_arithmetic(table);
  table.add_row_sums = add_row_sums;
  table.add_column_sums = add_column_sums;
}

}  // namespace kiln::kernels::KILN_ISA
