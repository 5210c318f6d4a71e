#pragma once

#include <optional>

#include "ir/expansions.h"
#include "ir/shape_rules.h"

// Complex tensors as pairs of real ones, and their Fourier transform.
namespace kiln {

struct Complex {
  Value real;
  /// Missing where it is known to be zero.
  std::optional<Value> imaginary;

  Value imaginary_or_zero() const;

  /// The same linear function of each part.
  template <class Function>
  Complex map(Function function) const {
    return {function(real), imaginary ? std::optional(function(*imaginary)) : std::nullopt};
  }
};

/// The complex form of any `product` that is linear in each of its two real operands.
Complex multiply(const Complex& a, const Complex& b, Value (*product)(Value, Value));
Complex times(const Complex& a, const Complex& b);

/// The first `bins` sums of `z[j] exp(sign 2 pi i j k / size)` along an axis that is no longer than `size`. With
/// `only_real`, their imaginary parts are dropped.
Complex fourier(const Complex& z, int64_t axis, const Dim& size, const Dim& bins, int64_t sign, bool only_real = false);
/// What the result of a `fourier` node stacks.
Complex parts_of(Value stack);

namespace rules {
Rule fourier;
}

namespace expansions {
Expansion fourier;
}

}  // namespace kiln
