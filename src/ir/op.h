#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ir/attributes.h"

namespace kiln {

/// Every operator has one result. The values have no order: ask for a `Trait`.
enum class Op : uint8_t {
#define KILN_OP(op, ...) op,
#include "ir/op_table.h"
#undef KILN_OP
};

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

/// What passes and targets may assume of an operator. One with no traits is refused wherever it lacks its own rule.
enum class Trait : uint32_t {
  None = 0,
  /// Names a stored tensor, and computes nothing.
  Leaf = 1 << 0,
  /// Makes its elements from its attributes.
  Generator = 1 << 1,
  /// A mathematical function of one number.
  Function = 1 << 2,
  /// Add, subtract, multiply and divide.
  Arithmetic = 1 << 3,
  /// Any other mathematical function of two numbers.
  BinaryFunction = 1 << 4,
  Bitwise = 1 << 5,
  Comparison = 1 << 6,
  Activation = 1 << 7,
  /// Combines the elements along `axes`.
  Reduction = 1 << 8,
  /// Picks a position along `axis`.
  ArgReduction = 1 << 9,
  Scan = 1 << 10,
  /// Copies elements to places that its attributes fix.
  Movement = 1 << 11,
  /// Its second operand holds indices into its first.
  Indexed = 1 << 12,
  /// Sums products: a matrix product or a convolution.
  Contraction = 1 << 13,
  Convolution = 1 << 14,
  Pooling = 1 << 15,
  /// See control.h.
  Control = 1 << 16,
  /// Its operands' dtypes are part of its meaning, so it cannot be computed in a wider one.
  MixedTypes = 1 << 17,
  /// A composite that the reference interpreter runs whole, since its expansion is slower or less exact.
  Direct = 1 << 18,
};

constexpr Trait operator|(Trait a, Trait b) {
  return static_cast<Trait>(static_cast<uint32_t>(a) | static_cast<uint32_t>(b));
}

struct OpInfo {
  std::string_view name;
  OpKind kind;
  Trait traits;
  int min_operands;
  int max_operands;
  /// Throws ShapeError. It checks all that a kernel relies on, since files are verified with it.
  Type (*infer)(const Signature&);
  /// A composite's meaning in simpler operators; null for a primitive.
  Value (*expand)(std::span<const Value> operands, const Attributes& attributes) = nullptr;
};

const OpInfo& info(Op op);
/// Whether the operator has any of `traits`.
inline bool has_trait(Op op, Trait traits) {
  return (static_cast<uint32_t>(info(op).traits) & static_cast<uint32_t>(traits)) != 0;
}
/// Throws UnsupportedError for an unknown name.
Op op_named(std::string_view name);

/// Checks the operand count and runs the shape rule.
Type infer_type(Op op, std::span<const Type* const> operands, const Attributes& attributes);

inline std::string to_text(Op op) { return std::string(info(op).name); }
inline std::string to_text(const Type& type) { return to_text(type.dtype) + to_text(type.shape); }

}  // namespace kiln
