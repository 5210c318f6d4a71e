#include "export/common/sizes.h"

#include <algorithm>
#include <charconv>

namespace kiln::exporting {
namespace {

// A Dim shows its structure only as its text, which is Python with every function of two arguments in brackets.
class SizeReader {
 public:
  SizeReader(Graph& graph, std::string_view text) : graph_(graph), rest_(text) {}

  Value comparison() {
    const Value left = total();
    if (skip(" == ")) return cast(combined(Op::Equal, left, total()), DType::Int64);
    return skip(" < ") ? cast(combined(Op::Less, left, total()), DType::Int64) : left;
  }

 private:
  bool skip(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  static Value combined(Op op, Value a, Value b) {
    const DType dtype = std::max(a.dtype(), b.dtype());
    return binary(op, cast(a, dtype), cast(b, dtype));
  }

  static Value real(Value x) { return cast(x, DType::Float64); }
  static Value rounded(Op op, Value x) { return cast(unary(op, real(x)), DType::Int64); }

  static Value floor_quotient(Value a, Value b) {
    if (is_floating(a.dtype()) || is_floating(b.dtype())) return rounded(Op::Floor, real(a) / real(b));
    const Value quotient = a / b;
    return quotient - cast((a - quotient * b) * b < 0, DType::Int64);
  }

  Value total() {
    for (Value sum = term();;) {
      const bool adds = skip(" + ");
      if (!adds && !skip(" - ")) return sum;
      sum = combined(adds ? Op::Add : Op::Sub, sum, term());
    }
  }

  Value term() {
    for (Value result = factor();;) {
      if (skip("*")) {
        result = combined(Op::Mul, result, factor());
      } else if (skip("//")) {
        result = floor_quotient(result, factor());
      } else if (skip("/")) {
        result = real(result) / real(factor());
      } else if (skip("%")) {
        const Value divisor = factor();
        const Value multiple = combined(Op::Mul, floor_quotient(result, divisor), divisor);
        result = cast(combined(Op::Sub, result, multiple), DType::Int64);
      } else {
        return result;
      }
    }
  }

  Value argument(std::string_view end) {
    const Value value = comparison();
    require<UnsupportedError>(skip(end), "a size expression has '{}' in it", rest_);
    return value;
  }

  Value of_two(Op op) {
    const Value first = argument(", ");
    return combined(op, op == Op::Pow ? real(first) : first, argument(")"));
  }

  Value factor() {
    if (skip("-")) return factor() * -1;
    if (skip("(")) return argument(")");
    if (skip("min(")) return of_two(Op::Minimum);
    if (skip("max(")) return of_two(Op::Maximum);
    if (skip("FloatPow(")) return of_two(Op::Pow);
    if (skip("floor(")) return rounded(Op::Floor, argument(")"));
    if (skip("ceil(")) return rounded(Op::Floor, argument(")") * -1) * -1;
    if (skip("trunc(")) return cast(argument(")"), DType::Int64);
    if (skip("round(")) return rounded(Op::Round, argument(")"));
    return !rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9' ? number() : symbol();
  }

  Value number() {
    int64_t whole = 0;
    double fraction = 0;
    const char* end = rest_.data() + rest_.size();
    const char* whole_end = std::from_chars(rest_.data(), end, whole).ptr;
    const char* real_end = std::from_chars(rest_.data(), end, fraction).ptr;
    rest_.remove_prefix(real_end - rest_.data());
    return real_end == whole_end ? scalar(graph_, DType::Int64, Dim(whole)) : scalar(graph_, DType::Float64, fraction);
  }

  Value symbol() {
    const std::string_view name = rest_.substr(0, rest_.find_first_of(" */%,)"));
    const auto found = std::ranges::find(graph_.symbols, name, &Symbol::name);
    require<UnsupportedError>(found != graph_.symbols.end(), "a size expression has '{}' in it", name);
    rest_.remove_prefix(name.size());
    return scalar(graph_, DType::Int64, Dim::symbol(static_cast<int>(found - graph_.symbols.begin()), *found));
  }

  Graph& graph_;
  std::string_view rest_;
};

}  // namespace

Value size_as_arithmetic(Graph& graph, const Dim& size) {
  if (size.is_constant()) return scalar(graph, DType::Int64, size);
  const std::string text = to_text(size);
  return SizeReader(graph, text).comparison();
}

}  // namespace kiln::exporting
