#include "ir/dim.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/integers.h"

namespace kiln {

using Function = Dim::Function;

/// A factor that the polynomial cannot see into. Its text is its identity.
struct Dim::Atom {
  std::string text;
  Interval bounds{};
  int symbol = -1;
  std::optional<Function> function;
  Dim a;
  Dim b;
  bool real = false;
  double literal = 0;
};

struct Dim::Term {
  int64_t coefficient;
  std::vector<std::shared_ptr<const Atom>> factors;  // sorted by text
};

namespace {

constexpr size_t kMaxTerms = 256;
constexpr size_t kMaxText = 1 << 14;

int64_t checked_add(int64_t a, int64_t b) {
  require<ShapeError>(!__builtin_add_overflow(a, b, &a), "A size overflows 64 bits.");
  return a;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  require<ShapeError>(!__builtin_mul_overflow(a, b, &a), "A size overflows 64 bits.");
  return a;
}

bool text_before(const std::shared_ptr<const Dim::Atom>& a, const std::shared_ptr<const Dim::Atom>& b) {
  return a->text < b->text;
}

bool factors_before(const Dim::Term& a, const Dim::Term& b) {
  return std::ranges::lexicographical_compare(a.factors, b.factors, text_before);
}

bool same_factors(const Dim::Term& a, const Dim::Term& b) {
  return std::ranges::equal(a.factors, b.factors, [](auto& x, auto& y) { return x == y || x->text == y->text; });
}

Dim::Interval multiply(Dim::Interval a, Dim::Interval b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto corners = {times(a.min, b.min), times(a.min, b.max), times(a.max, b.min), times(a.max, b.max)};
  return {std::min(corners), std::max(corners)};
}

bool gives_real(Function function, const Dim& a, const Dim& b) {
  const bool selects = function == Function::Min || function == Function::Max;
  return function >= Function::RealAdd || (selects && (a.is_real() || b.is_real()));
}

double apply_to_reals(Function function, double a, double b) {
  switch (function) {
    case Function::FloorDivide: return std::floor(a / b);
    case Function::Modulo: return a - b * std::floor(a / b);
    case Function::Min: return std::min(a, b);
    case Function::Max: return std::max(a, b);
    case Function::Equal: return a == b ? 1 : 0;
    case Function::Less: return a < b ? 1 : 0;
    case Function::Floor: return std::floor(a);
    case Function::Ceil: return std::ceil(a);
    case Function::Trunc: return std::trunc(a);
    case Function::Round: return std::nearbyint(a);
    case Function::RealAdd: return a + b;
    case Function::RealMultiply: return a * b;
    case Function::RealDivide: return a / b;
    case Function::RealPower: return std::pow(a, b);
  }
  return 0;
}

int64_t apply_to_values(Function function, const Dim& a, const Dim& b, SymbolValues values) {
  if ((function == Function::FloorDivide || function == Function::Modulo) && !a.is_real() && !b.is_real()) {
    const int64_t dividend = a.evaluate(values);
    const int64_t divisor = b.evaluate(values);
    require<ShapeError>(divisor != 0, "A size is divided by zero.");
    if (divisor == -1) return function == Function::Modulo ? 0 : checked_multiply(dividend, -1);
    return function == Function::Modulo ? floor_remainder(dividend, divisor) : floor_quotient(dividend, divisor);
  }
  const double result = apply_to_reals(function, a.evaluate_real(values), b.evaluate_real(values));
  require<ShapeError>(std::fabs(result) < 0x1p63, "A size overflows 64 bits.");
  return static_cast<int64_t>(result);
}

Dim::Interval bounds_of(Function function, Dim::Interval a, Dim::Interval b) {
  const auto monotonic = [&] {
    return Dim::Interval{apply_to_reals(function, a.min, b.min), apply_to_reals(function, a.max, b.max)};
  };
  switch (function) {
    case Function::Equal:
    case Function::Less: return {0, 1};
    case Function::Modulo: return b.min >= 0 ? Dim::Interval{0, b.max - 1} : Dim::Interval{-kInfinity, kInfinity};
    case Function::FloorDivide:
    case Function::RealDivide: {
      if (b.min <= 0) return {a.min >= 0 && b.min == 0 ? 0 : -kInfinity, kInfinity};
      const double low = a.min / (a.min >= 0 ? b.max : b.min);
      const double high = a.max / (a.max >= 0 ? b.min : b.max);
      return function == Function::RealDivide ? Dim::Interval{low, high}
                                              : Dim::Interval{std::floor(low), std::floor(high)};
    }
    case Function::RealMultiply: return multiply(a, b);
    case Function::RealPower: return {a.min >= 0 ? 0 : -kInfinity, kInfinity};
    default: return monotonic();
  }
}

std::string text_of(Function function, const Dim& a, const Dim& b) {
  const auto grouped = [](const Dim& dim) {
    const std::string text = to_text(dim);
    return text.find_first_of(" *-") == std::string::npos ? text : "(" + text + ")";
  };
  switch (function) {
    case Function::FloorDivide: return message("({}//{})", grouped(a), grouped(b));
    case Function::Modulo: return message("({}%{})", grouped(a), grouped(b));
    case Function::Min: return message("min({}, {})", a, b);
    case Function::Max: return message("max({}, {})", a, b);
    case Function::Equal: return message("({} == {})", a, b);
    case Function::Less: return message("({} < {})", a, b);
    case Function::Floor: return message("floor({})", a);
    case Function::Ceil: return message("ceil({})", a);
    case Function::Trunc: return message("trunc({})", a);
    case Function::Round: return message("round({})", a);
    case Function::RealAdd: return message("({} + {})", a, grouped(b));
    case Function::RealMultiply: return message("({}*{})", grouped(a), grouped(b));
    case Function::RealDivide: return message("({}/{})", grouped(a), grouped(b));
    case Function::RealPower: return message("FloatPow({}, {})", a, b);
  }
  return {};
}

}  // namespace

Dim Dim::from_atom(Atom atom) {
  require<ShapeError>(atom.text.size() <= kMaxText, "A size expression passes the limit of {} characters.", kMaxText);
  return from_terms({{1, {std::make_shared<const Atom>(std::move(atom))}}}, 0);
}

Dim Dim::from_terms(std::vector<Term> terms, int64_t constant) {
  std::ranges::sort(terms, factors_before);
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant = checked_add(constant, term.coefficient);
    } else if (!merged.empty() && same_factors(merged.back(), term)) {
      merged.back().coefficient = checked_add(merged.back().coefficient, term.coefficient);
    } else {
      require<ShapeError>(term.factors.size() <= kMaxTerms, "A size expression has too many factors.");
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  require<ShapeError>(merged.size() <= kMaxTerms, "A size expression passes the limit of {} terms.", kMaxTerms);
  Dim result(constant);
  if (!merged.empty()) result.terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
  return result;
}

Dim Dim::symbol(int index, const Symbol& symbol) {
  Atom atom;
  atom.text = symbol.name;
  atom.bounds = {static_cast<double>(symbol.min),
                 symbol.max == kUnbounded ? kInfinity : static_cast<double>(symbol.max)};
  atom.symbol = index;
  return from_atom(std::move(atom));
}

Dim Dim::real(double value) {
  require<ShapeError>(std::isfinite(value), "A size expression holds {}.", value);
  Atom atom;
  atom.text = message("{:#}", value);
  atom.bounds = {value, value};
  atom.real = true;
  atom.literal = value;
  return from_atom(std::move(atom));
}

Dim Dim::opaque(Function function, const Dim& a, const Dim& b) {
  return from_atom({.text = text_of(function, a, b),
                    .bounds = bounds_of(function, a.bounds(), b.bounds()),
                    .function = function,
                    .a = a,
                    .b = b,
                    .real = gives_real(function, a, b)});
}

// Takes out what divides evenly and flattens a division of a division, which is how strided layers nest.
Dim Dim::divide_by_constant(const Dim& a, int64_t divisor) {
  std::vector<Term> whole;
  std::vector<Term> rest;
  int64_t common = divisor;
  for (const Term& term : *a.terms_) {
    if (term.coefficient % divisor == 0) {
      whole.push_back({term.coefficient / divisor, term.factors});
    } else {
      rest.push_back(term);
      common = std::gcd(common, term.coefficient % divisor);
    }
  }
  Dim quotient = from_terms(std::move(whole), floor_quotient(a.constant_, divisor));
  if (rest.empty()) return quotient;
  for (Term& term : rest) term.coefficient /= common;
  const int64_t offset = floor_remainder(a.constant_, divisor) / common;
  divisor /= common;
  const Dim remainder = from_terms(std::move(rest), 0);
  const Atom* inner = remainder.lone_atom();
  if (inner != nullptr && inner->function == Function::FloorDivide && inner->b.is_constant() &&
      inner->b.constant_ > 0 && !inner->a.is_real()) {
    return quotient + floor_divide(inner->a + inner->b * offset, inner->b * divisor);
  }
  return quotient + opaque(Function::FloorDivide, remainder + offset, divisor);
}

Dim Dim::apply(Function function, const Dim& a, const Dim& b) {
  const auto is_literal = [](const Dim& dim) {
    return dim.is_constant() || (dim.is_real() && !dim.lone_atom()->function);
  };
  if (is_literal(a) && is_literal(b)) {
    if (gives_real(function, a, b)) return real(apply_to_reals(function, a.evaluate_real({}), b.evaluate_real({})));
    return apply_to_values(function, a, b, {});
  }
  if (a.is_real() || b.is_real() || function >= Function::RealAdd) return opaque(function, a, b);
  if (function >= Function::Floor) return a;
  if (function == Function::FloorDivide || function == Function::Modulo) {
    if (auto quotient = divide_exactly(a, b)) return function == Function::Modulo ? 0 : *quotient;
    if (function == Function::FloorDivide && b.is_constant() && b.constant_ > 0) {
      return divide_by_constant(a, b.constant_);
    }
    return opaque(function, a, b);
  }
  const Interval gap = (a - b).bounds();
  if (function == Function::Min && (gap.max <= 0 || gap.min >= 0)) return gap.max <= 0 ? a : b;
  if (function == Function::Max && (gap.max <= 0 || gap.min >= 0)) return gap.max <= 0 ? b : a;
  if (function == Function::Less && (gap.max < 0 || gap.min >= 0)) return gap.max < 0 ? 1 : 0;
  if (function == Function::Equal && (a == b || gap.max < 0 || gap.min > 0)) return a == b ? 1 : 0;
  const bool swap = (function == Function::Min || function == Function::Max) && to_text(b) < to_text(a);
  return swap ? opaque(function, b, a) : opaque(function, a, b);
}

const Dim::Atom* Dim::lone_atom() const {
  if (is_constant() || constant_ != 0 || terms_->size() != 1) return nullptr;
  const Term& term = terms_->front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

std::vector<Dim::Term> Dim::all_terms() const {
  std::vector<Term> terms = is_constant() ? std::vector<Term>() : *terms_;
  if (constant_ != 0) terms.push_back({constant_, {}});
  return terms;
}

bool Dim::is_real() const {
  const Atom* atom = lone_atom();
  return atom != nullptr && atom->real;
}

int64_t Dim::constant() const {
  require<UnsupportedError>(is_constant(), "a fixed number is needed where the model has the dynamic size {}", *this);
  return constant_;
}

std::optional<Dim::Affine> Dim::as_affine() const {
  if (is_constant() || terms_->size() != 1) return std::nullopt;
  const Term& term = terms_->front();
  if (term.factors.size() != 1 || term.factors[0]->symbol < 0) return std::nullopt;
  return Affine{term.factors[0]->symbol, term.coefficient, constant_};
}

Dim::Interval Dim::bounds() const {
  Interval total{static_cast<double>(constant_), static_cast<double>(constant_)};
  if (is_constant()) return total;
  for (const Term& term : *terms_) {
    Interval part{static_cast<double>(term.coefficient), static_cast<double>(term.coefficient)};
    for (const auto& factor : term.factors) part = multiply(part, factor->bounds);
    total = {total.min + part.min, total.max + part.max};
  }
  return total;
}

void Dim::list_symbols(std::vector<int>& symbols) const {
  if (is_constant()) return;
  for (const Term& term : *terms_) {
    for (const auto& atom : term.factors) {
      if (atom->symbol >= 0) symbols.push_back(atom->symbol);
      atom->a.list_symbols(symbols);
      atom->b.list_symbols(symbols);
    }
  }
}

int64_t Dim::evaluate_terms(SymbolValues values) const {
  int64_t total = constant_;
  for (const Term& term : *terms_) {
    int64_t part = term.coefficient;
    for (const auto& atom : term.factors) {
      require<ShapeError>(!atom->real, "The size {} is not an integer.", atom->text);
      part = checked_multiply(
          part, atom->function ? apply_to_values(*atom->function, atom->a, atom->b, values) : values[atom->symbol]);
    }
    total = checked_add(total, part);
  }
  return total;
}

double Dim::evaluate_real(SymbolValues values) const {
  if (!is_real()) return static_cast<double>(evaluate(values));
  const Atom& atom = *lone_atom();
  if (!atom.function) return atom.literal;
  return apply_to_reals(*atom.function, atom.a.evaluate_real(values), atom.b.evaluate_real(values));
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_real() || b.is_real()) return Dim::apply(Function::RealAdd, a, b);
  if (a.is_constant() || b.is_constant()) {
    Dim sum = a.is_constant() ? b : a;
    sum.constant_ = checked_add(a.constant_, b.constant_);
    return sum;
  }
  std::vector<Dim::Term> terms = *a.terms_;
  terms.insert(terms.end(), b.terms_->begin(), b.terms_->end());
  return Dim::from_terms(std::move(terms), checked_add(a.constant_, b.constant_));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_multiply(a.constant_, b.constant_);
  if (a.is_real() || b.is_real()) return Dim::apply(Function::RealMultiply, a, b);
  if (a == 1 || b == 1) return a == 1 ? b : a;
  std::vector<Dim::Term> terms;
  for (const Dim::Term& left : a.all_terms()) {
    for (const Dim::Term& right : b.all_terms()) {
      Dim::Term& term = terms.emplace_back(Dim::Term{checked_multiply(left.coefficient, right.coefficient), {}});
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors), text_before);
    }
  }
  return Dim::from_terms(std::move(terms), 0);
}

bool operator==(const Dim& a, const Dim& b) {
  if (a.constant_ != b.constant_ || a.is_constant() != b.is_constant()) return false;
  return a.terms_ == b.terms_ || std::ranges::equal(*a.terms_, *b.terms_, [](auto& x, auto& y) {
           return x.coefficient == y.coefficient && same_factors(x, y);
         });
}

std::optional<Dim> divide_exactly(const Dim& a, const Dim& b) {
  const std::vector<Dim::Term> divisor = b.all_terms();
  if (a == b && !divisor.empty()) return Dim(1);
  if (divisor.size() != 1 || divisor[0].coefficient <= 0) return std::nullopt;
  std::vector<Dim::Term> terms;
  for (const Dim::Term& term : a.all_terms()) {
    if (term.coefficient % divisor[0].coefficient != 0) return std::nullopt;
    if (!std::ranges::includes(term.factors, divisor[0].factors, text_before)) return std::nullopt;
    Dim::Term& quotient = terms.emplace_back(Dim::Term{term.coefficient / divisor[0].coefficient, {}});
    std::ranges::set_difference(term.factors, divisor[0].factors, std::back_inserter(quotient.factors), text_before);
  }
  return Dim::from_terms(std::move(terms), 0);
}

std::string to_text(const Dim& dim) {
  if (dim.is_constant()) return std::to_string(dim.constant_);
  std::string text;
  for (const Dim::Term& term : dim.all_terms()) {
    const bool negative = term.coefficient < 0;
    if (!text.empty()) text += negative ? " - " : " + ";
    if (text.empty() && negative) text += '-';
    std::vector<std::string> parts;
    const std::string magnitude = std::to_string(term.coefficient).substr(negative ? 1 : 0);
    if (magnitude != "1" || term.factors.empty()) parts.push_back(magnitude);
    for (const auto& factor : term.factors) parts.push_back(factor->text);
    text += join(parts, "*");
  }
  return text;
}

bool may_equal(const Dim& a, const Dim& b) { return a == b || (may_be_at_most(a, b) && may_be_at_most(b, a)); }

bool may_be_at_most(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return a.constant() <= b.constant();
  return !((a - b).bounds().min > 0);
}

}  // namespace kiln
