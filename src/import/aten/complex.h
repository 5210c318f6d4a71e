#pragma once

#include "import/rules.h"

namespace kiln::aten {

struct Complex {
  Value real;
  /// Missing where it is known to be zero.
  std::optional<Value> imaginary;

  Value imaginary_or_zero() const { return imaginary ? broadcast(*imaginary, real.shape()) : full_like(real, 0); }
  Results results() const { return {real, imaginary_or_zero()}; }

  /// The same linear function of each part.
  template <class Function>
  Complex map(Function function) const {
    return {function(real), imaginary ? std::optional(function(*imaginary)) : std::nullopt};
  }
};

/// A tensor or a number, real or complex, with parts of `dtype`.
Complex complex_operand(const AtenCall& call, std::string_view name, DType dtype);

/// The complex form of any `product` that is linear in each of its two real operands.
template <class Product>
Complex multiply(const Complex& a, const Complex& b, Product product) {
  Complex result{product(a.real, b.real)};
  if (a.imaginary && b.imaginary) {
    return {result.real - product(*a.imaginary, *b.imaginary),
            product(a.real, *b.imaginary) + product(*a.imaginary, b.real)};
  }
  if (a.imaginary || b.imaginary)
    result.imaginary = product(a.imaginary.value_or(a.real), b.imaginary.value_or(b.real));
  return result;
}

inline Complex times(const Complex& a, const Complex& b) {
  return multiply(a, b, [](Value x, Value y) { return x * y; });
}

}  // namespace kiln::aten
