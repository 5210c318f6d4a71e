#include <array>
#include <cmath>

#include "reference/operators.h"

namespace kiln::reference {
namespace {

constexpr int64_t kChunk = 512;

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64_t result = 1;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, base = times(base, base)) {
    if ((bits & 1) != 0) result = times(result, base);
  }
  return result;
}

double apply(Op op, double a, double b) {
  switch (op) {
    case Op::Floor: return std::floor(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Trunc: return std::trunc(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Rsqrt: return 1 / std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Expm1: return std::expm1(a);
    case Op::Log: return std::log(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Log2: return std::log2(a);
    case Op::Log10: return std::log10(a);
    case Op::SignBit: return std::signbit(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tan: return std::tan(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Atan: return std::atan(a);
    case Op::Sinh: return std::sinh(a);
    case Op::Cosh: return std::cosh(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Asinh: return std::asinh(a);
    case Op::Acosh: return std::acosh(a);
    case Op::Atanh: return std::atanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Sigmoid: return 1 / (1 + std::exp(-a));
    case Op::Neg: return -a;
    case Op::Abs: return std::fabs(a);
    case Op::Div: return a / b;
    case Op::Rem: return std::fmod(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Atan2: return std::atan2(a, b);
    default: fail("{} is not defined on floats.", op);
  }
}

int64_t apply(Op op, int64_t a, int64_t b) {
  require<InputError>(b != 0 || (op != Op::Div && op != Op::Rem), "An integer is divided by zero");
  switch (op) {
    case Op::Abs: return a < 0 ? times(a, int64_t{-1}) : a;
    case Op::Neg: return times(a, int64_t{-1});
    case Op::Not: return ~a;
    case Op::Div: return b == -1 ? times(a, b) : a / b;
    case Op::Rem: return b == -1 ? 0 : a % b;
    case Op::Pow: return integer_power(a, b);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    default: fail("{} is not defined on integers.", op);
  }
}

template <class Number>
Number element(const Call& call, Number a, Number b, Number c) {
  switch (call.op) {
    case Op::Cast: return a;
    case Op::Add: return plus(a, b);
    case Op::Sub: return plus(a, times(b, Number{-1}));
    case Op::Mul: return times(a, b);
    case Op::Maximum: return a > b || std::isnan(a) ? a : b;
    case Op::Minimum: return a < b || std::isnan(a) ? a : b;
    case Op::Equal: return a == b;
    case Op::NotEqual: return a != b;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    case Op::Where: return a != 0 ? b : c;
    case Op::Not: return call.result.dtype() == DType::Bool ? a == 0 : apply(call.op, a, b);
    default: return apply(call.op, a, b);
  }
}

template <class Number>
void map_elements(const Call& call) {
  const Tensor& result = call.result;
  LoopNest nest{result.shape(), {}};
  for (const Tensor& operand : call.operands) nest.strides.push_back(broadcast_strides(operand.shape(), result.rank()));
  nest = nest.merged(1);
  std::array<std::array<Number, kChunk>, 3> values{};
  for (int64_t done = 0; done < result.size();) {
    const int64_t count = std::min(kChunk, nest.sizes.back() - done % nest.sizes.back());
    for (size_t i = 0; i < call.operands.size(); ++i) {
      const std::byte* first =
          call[i].bytes() + offset_at(done, nest.sizes, nest.strides[i]) * size_of(call[i].dtype());
      read_elements(call[i].dtype(), first, nest.strides[i].back(), count, values[i].data());
    }
    for (int64_t i = 0; i < count; ++i) values[0][i] = element(call, values[0][i], values[1][i], values[2][i]);
    write_elements(values[0].data(), count, result.dtype(), result.bytes() + done * size_of(result.dtype()), 1);
    done += count;
  }
}

}  // namespace

void pointwise(const Call& call) {
  with_number_type(call.operands.back().dtype(), [&]<class Number>(Number) { map_elements<Number>(call); });
}

}  // namespace kiln::reference
