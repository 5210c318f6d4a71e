#pragma once

#include <cstdint>

// The threaded code that runs a fused loop's formula.
namespace kiln::kernels {

/// Truth values are 0 and 1. Clamp and MulAdd take three operands in the order of their names.
// clang-format off
enum class Arithmetic : uint8_t {
  Add, Sub, Mul, Div, MulAdd, Maximum, Minimum, Clamp, Equal, NotEqual, Less, LessEqual, Where,
  Neg, Abs, Sqrt, Rsqrt, Exp, Erf, Tanh, Sigmoid,
  Silu, Gelu, GeluTanh, HardSwish, SiluGrad, GeluGrad, ToBFloat16, ToFloat16,
  SignBit, Floor, Round, Trunc, Expm1, Log, Log1p, Log2, Log10, Sin, Cos, Tan, Asin, Acos, Atan,
  Sinh, Cosh, Asinh, Acosh, Atanh, Pow, Rem, Atan2,
};
// clang-format on
constexpr int kArithmeticCount = static_cast<int>(Arithmetic::Atan2) + 1;

[[gnu::always_inline]] constexpr int operand_count(Arithmetic operation) {
  using enum Arithmetic;
  if (operation == MulAdd || operation == Clamp || operation == Where) return 3;
  return operation < Where || operation >= Pow ? 2 : 1;
}

[[gnu::always_inline]] constexpr bool has_float64_form(Arithmetic operation) {
  return operation < Arithmetic::Silu || operation > Arithmetic::ToFloat16;
}

/// A formula runs on this many vectors at a time, which stay in registers from step to step as "the held value".
/// One in float64 has half as many numbers in them, and its counts and offsets are still of 32-bit words.
constexpr int kHeldVectors = 8;

/// Where a step finds an operand: at the same place throughout, moving with the elements, or at their place in a
/// period.
enum class Motion : uint8_t { Fixed, Linear, Periodic };

struct FormulaOperand {
  float* first;
  Motion motion;
};

/// Store writes the held value to its operand and Sum adds it there; Load replaces it.
enum class Transfer : uint8_t { Load, Store, Sum, SumFloat64, End };

/// An operation over whole vectors in memory. The result may be one of the operands.
using Map = void (*)(const void* a, const void* b, const void* c, void* y, int64_t vectors);

/// A step's code, for whole groups of vectors and for a single one. It ends by jumping to the next step's.
struct StepCode {
  void (*entries[2])();
  /// What they call, unless they compute the operation themselves.
  Map map;
};

/// Its operands are those of its operation that are not the held value, in order.
struct FormulaStep {
  StepCode code;
  FormulaOperand operands[2];
};

/// Periodic operands are readable and writable for a group past `period`, which is no less than a group.
struct FormulaRun {
  const FormulaStep* steps;
  int64_t count;
  int64_t period;
  /// Arrays that are read from first to last, and are worth asking for ahead.
  float* const* streams;
  int64_t stream_count;
};

}  // namespace kiln::kernels
