#pragma once

#include "kernels/simd/elementary.h"
#include "kernels/simd/formats.h"
#include "kernels/simd/functions.h"

// What each operation of a formula computes.
namespace kiln::kernels::KILN_ISA {

template <class V>
KILN_INLINE V truth(Mask<V> mask) {
  return bit_cast<V>(mask & bit_cast<Mask<V>>(real<V>(1)));
}

template <Arithmetic kOperation, class V>
KILN_INLINE V apply(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
  using enum Arithmetic;
  if constexpr (kOperation == Add) return a + b;
  if constexpr (kOperation == Sub) return a - b;
  if constexpr (kOperation == Mul) return a * b;
  if constexpr (kOperation == Div) return a / b;
  if constexpr (kOperation == MulAdd) return a * b + c;
  if constexpr (kOperation == Maximum) return maximum(a, b);
  if constexpr (kOperation == Minimum) return minimum(a, b);
  if constexpr (kOperation == Clamp) return clamp(a, b, c);
  if constexpr (kOperation == Equal) return truth<V>(a == b);
  if constexpr (kOperation == NotEqual) return truth<V>(a != b);
  if constexpr (kOperation == Less) return truth<V>(a < b);
  if constexpr (kOperation == LessEqual) return truth<V>(a <= b);
  if constexpr (kOperation == Where) return a != 0 ? b : c;
  if constexpr (kOperation == Neg) return -a;
  if constexpr (kOperation == Abs) return magnitude(a);
  if constexpr (kOperation == Sqrt) return square_root(a);
  if constexpr (kOperation == Rsqrt) return 1 / square_root(a);
  if constexpr (kOperation == Exp) return exponential(a);
  if constexpr (kOperation == Erf) return error_function(a);
  if constexpr (kOperation == Tanh) return hyperbolic_tangent(a);
  if constexpr (kOperation == Sigmoid) return sigmoid(a);
  if constexpr (kOperation == Silu) return silu(a);
  if constexpr (kOperation == Gelu) return gelu(a);
  if constexpr (kOperation == GeluTanh) return gelu_tanh(a);
  if constexpr (kOperation == HardSwish) return hardswish(a);
  if constexpr (kOperation == SiluGrad) return silu_slope(a);
  if constexpr (kOperation == GeluGrad) return gelu_slope(a);
  if constexpr (kOperation == ToBFloat16) return bit_cast<Vec>(round_to_bfloat16(a) << 16);
  if constexpr (kOperation == ToFloat16) return from_float16(to_float16(a));
  if constexpr (kOperation == SignBit) return truth<V>(has_sign_bit(a));
  if constexpr (kOperation == Floor) return rounded_down(a);
  if constexpr (kOperation == Round) return nearest_whole(a);
  if constexpr (kOperation == Trunc) return truncated(a);
  if constexpr (kOperation == Expm1) return exponential_minus_one(a);
  if constexpr (kOperation == Log) return logarithm(a);
  if constexpr (kOperation == Log1p) return logarithm_of_one_plus(a);
  if constexpr (kOperation == Log2) return binary_logarithm(a);
  if constexpr (kOperation == Log10) return decimal_logarithm(a);
  if constexpr (kOperation == Sin) return circular<Circular::Sine>(a);
  if constexpr (kOperation == Cos) return circular<Circular::Cosine>(a);
  if constexpr (kOperation == Tan) return circular<Circular::Tangent>(a);
  if constexpr (kOperation == Asin) return arc_tangent(a, other_leg(a));
  if constexpr (kOperation == Acos) return arc_tangent(other_leg(a), a);
  if constexpr (kOperation == Atan) return arc_tangent(a, real<V>(1));
  if constexpr (kOperation == Sinh) return hyperbolic<false>(a);
  if constexpr (kOperation == Cosh) return hyperbolic<true>(a);
  if constexpr (kOperation == Asinh) return area_sine(a);
  if constexpr (kOperation == Acosh) return area_cosine(a);
  if constexpr (kOperation == Atanh) return area_tangent(a);
  if constexpr (kOperation == Pow) return power(a, b);
  if constexpr (kOperation == Rem) return truncated_remainder(a, b);
  if constexpr (kOperation == Atan2) return arc_tangent(a, b);
}

/// Whether a float32 step has the operation's code in it. The others call a `Map`, which keeps the library small.
KILN_INLINE constexpr bool is_inlined(Arithmetic operation) { return operation < Arithmetic::SignBit; }

}  // namespace kiln::kernels::KILN_ISA
