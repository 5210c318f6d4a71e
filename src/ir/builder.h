#pragma once

#include <algorithm>
#include <optional>

#include "ir/graph.h"

// Graphs written as ordinary arithmetic. Axes may count from the end, and a step that changes nothing adds no node.
namespace kiln {

Value constant(Graph& graph, Tensor value);
Value scalar(Graph& graph, DType dtype, double value);
Value scalar(Graph& graph, DType dtype, const Dim& value);
Value full(Graph& graph, const Type& type, double value);
Value iota(Graph& graph, const Dim& size);
/// The value of a constant with one element, looking through views of it.
std::optional<double> uniform_value(Value x);

/// A value, or a number that takes the dtype of the value beside it.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): converting is this class's whole job
  Operand(Value value) : content_(value) {}
  Operand(double number) : content_(number) {}
  Operand(const Dim& size) : content_(size) {}
  // NOLINTEND(google-explicit-constructor)

  const Value* value() const { return std::get_if<Value>(&content_); }
  Value beside(const Operand& other) const;

 private:
  std::variant<Value, double, Dim> content_;
};

inline Value unary(Op op, Value x) { return x.graph().add(op, {x}); }
Value binary(Op op, const Operand& a, const Operand& b);

// At least one side must be a Value, or these would also catch arithmetic on Dims.
template <class A, class B>
concept Operands = std::is_same_v<A, Value> || std::is_same_v<B, Value>;

// clang-format off
template <class A, class B> requires Operands<A, B> Value operator+(A a, B b) { return binary(Op::Add, a, b); }
template <class A, class B> requires Operands<A, B> Value operator-(A a, B b) { return binary(Op::Sub, a, b); }
template <class A, class B> requires Operands<A, B> Value operator*(A a, B b) { return binary(Op::Mul, a, b); }
template <class A, class B> requires Operands<A, B> Value operator/(A a, B b) { return binary(Op::Div, a, b); }
template <class A, class B> requires Operands<A, B> Value operator<(A a, B b) { return binary(Op::Less, a, b); }
template <class A, class B> requires Operands<A, B> Value operator>(A a, B b) { return binary(Op::Less, b, a); }
template <class A, class B> requires Operands<A, B> Value operator<=(A a, B b) { return binary(Op::LessEqual, a, b); }
template <class A, class B> requires Operands<A, B> Value operator>=(A a, B b) { return binary(Op::LessEqual, b, a); }
// clang-format on

inline Value operator-(Value x) { return unary(Op::Neg, x); }
inline Value operator~(Value x) { return unary(Op::Not, x); }
inline Value operator&(Value a, Value b) { return binary(Op::And, a, b); }
inline Value operator|(Value a, Value b) { return binary(Op::Or, a, b); }
inline Value equal(Value a, const Operand& b) { return binary(Op::Equal, a, b); }
inline Value not_equal(Value a, const Operand& b) { return binary(Op::NotEqual, a, b); }
inline Value maximum(Value a, const Operand& b) { return binary(Op::Maximum, a, b); }
inline Value minimum(Value a, const Operand& b) { return binary(Op::Minimum, a, b); }
inline Value pow(Value a, const Operand& b) { return binary(Op::Pow, a, b); }
inline Value abs(Value x) { return unary(Op::Abs, x); }
inline Value exp(Value x) { return unary(Op::Exp, x); }
inline Value log(Value x) { return unary(Op::Log, x); }
inline Value sqrt(Value x) { return unary(Op::Sqrt, x); }
inline Value rsqrt(Value x) { return unary(Op::Rsqrt, x); }
inline Value tanh(Value x) { return unary(Op::Tanh, x); }
inline Value sigmoid(Value x) { return unary(Op::Sigmoid, x); }
inline Value detach(Value x) { return is_floating(x.dtype()) ? unary(Op::Detach, x) : x; }
inline Value full_like(Value x, double value) { return full(x.graph(), x.type(), value); }

/// A cast that the model itself asks for.
Value convert(Value x, DType dtype);
/// The same where it only gives an operator's result or operand its dtype. A target may skip its rounding to 16 bits.
Value cast(Value x, DType dtype);
/// Half precision as float32. A formula of several steps works in that and rounds once, as PyTorch's kernels do.
inline DType widened(DType dtype) { return is_floating(dtype) ? std::max(dtype, DType::Float32) : dtype; }
inline Value widened(Value x) { return cast(x, widened(x.dtype())); }
Value where(Value mask, const Operand& a, const Operand& b);
Value clamp(Value x, double min, double max);
Value sign(Value x);

/// The reduced axes stay, with size one.
Value reduce(Op op, Value x, Sizes axes);
inline Value sum(Value x, Sizes axes) { return reduce(Op::Sum, x, std::move(axes)); }
Value mean(Value x, const Sizes& axes);
/// The inverse of broadcasting from `shape`.
Value sum_to(Value x, const Shape& shape);
/// Any operator with an `axis` attribute.
Value along(Op op, Value x, int64_t axis, const Attributes& attributes = {});
/// `first`, `first + 1`, ... up to but not including `end`.
Sizes axis_range(int64_t first, int64_t end);

Value reshape(Value x, const Shape& shape);
inline Value flatten(Value x) { return reshape(x, {product(x.shape())}); }
Value unsqueeze(Value x, int64_t axis);
Value squeeze(Value x, const Sizes& axes);
/// A row, shaped to broadcast along `axis` of a tensor of `rank`.
Value spread(Value row, int axis, int rank);
Value permute(Value x, Sizes order);
Value transpose(Value x, int64_t a = -2, int64_t b = -1);
Sizes inverse_order(const Sizes& order);
Value broadcast(Value x, const Shape& shape);
Value slice(Value x, int64_t axis, const Dim& start, const Dim& size, int64_t step = 1);
Value update_slice(Value x, Value values, int64_t axis, const Dim& start, int64_t step = 1);
Value concat(const std::vector<Value>& parts, int64_t axis);
Value pad(Value x, const Shape& before, const Shape& after, const Operand& value);

/// `what` names an index in the error, such as "class label".
Value check_index(Value indices, const Dim& size, bool wraps, const std::string& what);
/// Zeros, provided that `mask` is false everywhere; otherwise the call is refused with `complaint`.
Value refuse_where(Value mask, const std::string& complaint);
/// The axes of `indices` take the place of `axis`. The indices must be in range.
Value take(Value x, Value indices, int64_t axis);
Value put(Value x, Value indices, Value slices, int64_t axis, bool accumulate);
Value gather(Value x, Value indices, int64_t axis);
Value scatter(Value x, Value indices, Value values, int64_t axis, bool accumulate);

inline Value matmul(Value a, Value b) { return a.graph().add(Op::MatMul, {a, b}); }

}  // namespace kiln
