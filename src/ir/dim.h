#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/format.h"
#include "kiln/tensor.h"

namespace kiln {

/// Sizes or dtypes that do not fit an operator. Callers turn it into an error about the user's input or file.
class ShapeError : public Error {
 public:
  using Error::Error;
};

constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A size that each call chooses, within bounds.
struct Symbol {
  std::string name;
  int64_t min = 0;
  int64_t max = kUnbounded;
  /// Whether a node gives it its value during the call, rather than an input's shape. These follow all the others.
  bool from_data = false;
};

/// One value for each of a graph's symbols, in order.
using SymbolValues = std::span<const int64_t>;

/// An integer expression over symbols, kept as a polynomial in a canonical form so that equal sizes usually
/// compare equal. Conditions are expressions too, with the value 0 or 1.
class Dim {
 public:
  enum class Function : uint8_t {
    FloorDivide,
    Modulo,
    Min,
    Max,
    Equal,
    Less,
    // These round a real expression, which follows Python's float arithmetic.
    Floor,
    Ceil,
    Trunc,
    Round,
    // These give real values, and may only be arguments of each other, a rounding, a comparison, Min or Max.
    RealAdd,
    RealMultiply,
    RealDivide,
    RealPower,
  };

  struct Interval {
    double min;
    double max;
  };

  struct Affine {
    int symbol;
    int64_t scale;
    int64_t offset;
  };

  Dim(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor): an integer is a Dim
  static Dim symbol(int index, const Symbol& symbol);
  static Dim real(double value);
  static Dim apply(Function function, const Dim& a, const Dim& b = 0);

  bool is_constant() const { return terms_ == nullptr; }
  bool is_real() const;
  /// Throws UnsupportedError if the value depends on a symbol.
  int64_t constant() const;
  /// The form `scale * symbol + offset`, if this has it.
  std::optional<Affine> as_affine() const;
  /// Holds every value that this can take, and perhaps more.
  Interval bounds() const;
  /// Appends the index of each symbol that it mentions.
  void list_symbols(std::vector<int>& symbols) const;

  int64_t evaluate(SymbolValues values) const { return is_constant() ? constant_ : evaluate_terms(values); }
  double evaluate_real(SymbolValues values) const;

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  /// True when the two are the same expression. Different expressions may still be equal on every call.
  friend bool operator==(const Dim& a, const Dim& b);
  /// The quotient, when `b` is a single product that divides every term of `a`, or is `a` itself.
  friend std::optional<Dim> divide_exactly(const Dim& a, const Dim& b);
  /// Python syntax, which `parse_dim` reads back.
  friend std::string to_text(const Dim& dim);

  struct Atom;
  struct Term;

 private:
  static Dim from_atom(Atom atom);
  static Dim from_terms(std::vector<Term> terms, int64_t constant);
  static Dim opaque(Function function, const Dim& a, const Dim& b);
  static Dim divide_by_constant(const Dim& a, int64_t divisor);
  const Atom* lone_atom() const;
  std::vector<Term> all_terms() const;
  int64_t evaluate_terms(SymbolValues values) const;

  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

inline Dim operator-(const Dim& a) { return a * Dim(-1); }
inline Dim operator-(const Dim& a, const Dim& b) { return a + -b; }
inline Dim floor_divide(const Dim& a, const Dim& b) { return Dim::apply(Dim::Function::FloorDivide, a, b); }
inline Dim ceil_divide(const Dim& a, const Dim& b) { return floor_divide(a + b - 1, b); }
inline Dim min(const Dim& a, const Dim& b) { return Dim::apply(Dim::Function::Min, a, b); }
inline Dim max(const Dim& a, const Dim& b) { return Dim::apply(Dim::Function::Max, a, b); }
inline Dim is_less(const Dim& a, const Dim& b) { return Dim::apply(Dim::Function::Less, a, b); }

/// False only when the claim fails on every call. What stays open is checked again once the sizes are known.
bool may_equal(const Dim& a, const Dim& b);
bool may_be_at_most(const Dim& a, const Dim& b);

}  // namespace kiln
