#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ir/attributes.h"

namespace kiln {

/// Every operator has one result. `op.cpp` declares each one's name, operands, attributes, shape rule and expansion.
// clang-format off
enum class Op : uint8_t {
  Input, State, Constant, Size, Iota, Random,
  Neg, Abs, Floor, Round, Trunc, Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh,
  Tanh, Asinh, Acosh, Atanh, Erf, Sigmoid, Not, Cast, Detach,
  Add, Sub, Mul, Div, Rem, Pow, Atan2, Maximum, Minimum, And, Or, Xor, Equal, NotEqual, Less, LessEqual,
  Where, Overwrite,
  Sum, Prod, Max, Min, ArgMax, ArgMin, CumSum, CumProd, ArgSort,
  Reshape, Permute, Broadcast, Slice, UpdateSlice, Concat, Flip, Pad,
  CheckIndex, Take, Put, Gather, Scatter,
  MatMul, Conv, ConvTranspose, ConvWeightGrad, MaxPool, MaxPoolIndex, MaxPoolGrad, AvgPool, AvgPoolGrad,
  Clamp, Silu, Gelu, GeluTanh, HardSwish, Softmax, LogSoftmax, LayerNorm, Normalize, Attention, Resize,
  SiluSlope, GeluSlope, LayerNormGrad, AttentionGrad,
  ScatterReduce, Suppress, Measure, Cond, While, QuantizedMatMul, QuantizedConv,
};
// clang-format on

struct Type {
  DType dtype = DType::Float32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const Type&) const = default;
};

class Value;

/// What a shape rule sees of a node.
struct Signature {
  std::span<const Type* const> operands;
  const Attributes& attributes;

  const Type& operator[](size_t index) const { return *operands[index]; }
};

enum class OpKind : uint8_t {
  Source,
  /// Each result element comes from the operands' elements at the same place; size-one axes broadcast.
  Pointwise,
  /// Rearranges one operand with no arithmetic, so strides can stand for it.
  View,
  Other,
};

struct OpInfo {
  Op op;
  std::string_view name;
  OpKind kind;
  int min_operands;
  int max_operands;
  /// Throws ShapeError. It checks all that a kernel relies on, since files are verified with it.
  Type (*infer)(const Signature&);
  /// A composite's meaning in simpler operators; null for a primitive.
  Value (*expand)(std::span<const Value> operands, const Attributes& attributes) = nullptr;
};

const OpInfo& info(Op op);
/// Throws UnsupportedError for an unknown name.
Op op_named(std::string_view name);

/// Checks the operand count and runs the shape rule.
Type infer_type(Op op, std::span<const Type* const> operands, const Attributes& attributes);

inline std::string to_text(Op op) { return std::string(info(op).name); }
inline std::string to_text(const Type& type) { return to_text(type.dtype) + to_text(type.shape); }

}  // namespace kiln
