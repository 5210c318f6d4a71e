#include "ir/dim_parser.h"

#include <cctype>
#include <charconv>
#include <map>
#include <numeric>

#include "ir/shape.h"

namespace kiln {
namespace {

using Function = Dim::Function;

constexpr int kMaxNesting = 100;

Dim equal(const Dim& a, const Dim& b) { return Dim::apply(Function::Equal, a, b); }
Dim negate(const Dim& a) { return equal(a, 0); }
Dim not_equal(const Dim& a, const Dim& b) { return negate(equal(a, b)); }
Dim greater(const Dim& a, const Dim& b) { return is_less(b, a); }
Dim at_most(const Dim& a, const Dim& b) { return negate(is_less(b, a)); }
Dim at_least(const Dim& a, const Dim& b) { return negate(is_less(a, b)); }
Dim add(const Dim& a, const Dim& b) { return a + b; }
Dim multiply(const Dim& a, const Dim& b) { return a * b; }
Dim modulo(const Dim& a, const Dim& b) { return Dim::apply(Function::Modulo, a, b); }
Dim divide(const Dim& a, const Dim& b) { return Dim::apply(Function::RealDivide, a, b); }
Dim real_power(const Dim& a, const Dim& b) { return Dim::apply(Function::RealPower, a, b); }
Dim identity(const Dim& a) { return a; }
Dim to_real(const Dim& a) { return a.is_real() ? a : Dim::real(1) * a; }
Dim absolute(const Dim& a) { return max(a, -a); }
Dim square_root(const Dim& a) { return real_power(a, Dim::real(0.5)); }

Dim power(const Dim& base, const Dim& exponent) {
  if (!exponent.is_constant() || exponent.constant() < 0 || exponent.constant() > 16) return real_power(base, exponent);
  return product(Shape(exponent.constant(), base));
}

template <Function kFunction>
Dim rounded(const Dim& a) {
  return Dim::apply(kFunction, a);
}

using Unary = Dim (*)(const Dim&);
using Binary = Dim (*)(const Dim&, const Dim&);

const std::map<std::string_view, Unary>& unary_functions() {
  static const std::map<std::string_view, Unary> functions = {{"Integer", identity},
                                                              {"Identity", identity},
                                                              {"Float", to_real},
                                                              {"ToFloat", to_real},
                                                              {"float", to_real},
                                                              {"sym_float", to_real},
                                                              {"Not", negate},
                                                              {"sym_not", negate},
                                                              {"Abs", absolute},
                                                              {"abs", absolute},
                                                              {"floor", rounded<Function::Floor>},
                                                              {"FloorToInt", rounded<Function::Floor>},
                                                              {"ceil", rounded<Function::Ceil>},
                                                              {"ceiling", rounded<Function::Ceil>},
                                                              {"CeilToInt", rounded<Function::Ceil>},
                                                              {"trunc", rounded<Function::Trunc>},
                                                              {"TruncToInt", rounded<Function::Trunc>},
                                                              {"int", rounded<Function::Trunc>},
                                                              {"sym_int", rounded<Function::Trunc>},
                                                              {"round", rounded<Function::Round>},
                                                              {"RoundToInt", rounded<Function::Round>},
                                                              {"sqrt", square_root},
                                                              {"_sym_sqrt", square_root},
                                                              {"OpaqueUnaryFn_sqrt", square_root}};
  return functions;
}

// With more than two arguments these fold from the left.
const std::map<std::string_view, Binary>& binary_functions() {
  static const std::map<std::string_view, Binary> functions = {{"Add", add},
                                                               {"Mul", multiply},
                                                               {"Pow", power},
                                                               {"PowByNatural", power},
                                                               {"FloatPow", real_power},
                                                               {"FloorDiv", floor_divide},
                                                               {"CleanDiv", floor_divide},
                                                               {"CeilDiv", ceil_divide},
                                                               {"Mod", modulo},
                                                               {"PythonMod", modulo},
                                                               {"Rational", divide},
                                                               {"IntTrueDiv", divide},
                                                               {"FloatTrueDiv", divide},
                                                               {"Min", min},
                                                               {"min", min},
                                                               {"sym_min", min},
                                                               {"Max", max},
                                                               {"max", max},
                                                               {"sym_max", max},
                                                               {"And", min},
                                                               {"Or", max},
                                                               {"Equality", equal},
                                                               {"Eq", equal},
                                                               {"Unequality", not_equal},
                                                               {"Ne", not_equal},
                                                               {"StrictLessThan", is_less},
                                                               {"LessThan", at_most},
                                                               {"StrictGreaterThan", greater},
                                                               {"GreaterThan", at_least}};
  return functions;
}

class Parser {
 public:
  Parser(std::string_view text, const NameResolver& resolve) : whole_(text), rest_(text), resolve_(resolve) {}

  Dim parse() {
    Dim result = disjunction();
    skip_spaces();
    if (!rest_.empty()) refuse("unexpected text");
    return result;
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const {
    fail<UnsupportedError>("Cannot read the size expression \"{}\": {}.", whole_.substr(0, 200), reason);
  }

  static bool is_name_letter(char letter) {
    const auto byte = static_cast<unsigned char>(letter);
    return std::isalnum(byte) != 0 || letter == '_' || byte >= 0x80;
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    if (is_name_letter(token[0]) && rest_.size() > token.size() && is_name_letter(rest_[token.size()])) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(message("expected '{}'", token));
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_through(char last) {
    const size_t end = rest_.find(last);
    if (end == std::string_view::npos) refuse(message("expected '{}'", last));
    return take(end + 1);
  }

  std::string_view word() {
    size_t length = 0;
    while (length < rest_.size() && (is_name_letter(rest_[length]) || rest_[length] == '.')) ++length;
    return take(length);
  }

  Dim disjunction() {
    Dim result = conjunction();
    while (accept("or") || accept("|")) result = max(result, conjunction());
    return result;
  }

  Dim conjunction() {
    Dim result = negation();
    while (accept("and") || accept("&")) result = min(result, negation());
    return result;
  }

  Dim negation() { return accept("not") ? negate(comparison()) : comparison(); }

  Binary comparator() {
    constexpr std::pair<std::string_view, Binary> kComparators[] = {
        {"==", equal}, {"!=", not_equal}, {"<=", at_most}, {">=", at_least}, {"<", is_less}, {">", greater}};
    for (const auto& [token, function] : kComparators) {
      if (accept(token)) return function;
    }
    return nullptr;
  }

  Dim comparison() {
    Dim left = sum();
    std::optional<Dim> chain;
    while (Binary compare = comparator()) {
      Dim right = sum();
      chain = min(chain.value_or(1), compare(left, right));
      left = right;
    }
    return chain.value_or(left);
  }

  Dim sum() {
    for (Dim result = term();;) {
      if (accept("+")) {
        result = result + term();
      } else if (accept("-")) {
        result = result - term();
      } else {
        return result;
      }
    }
  }

  Dim term() {
    for (Dim result = factor();;) {
      if (accept("*")) {
        result = result * factor();
      } else if (accept("//")) {
        result = floor_divide(result, factor());
      } else if (accept("/")) {
        result = divide(result, factor());
      } else if (accept("%")) {
        result = modulo(result, factor());
      } else {
        return result;
      }
    }
  }

  Dim factor() {
    if (++nesting_ > kMaxNesting) refuse(message("it nests more than {} deep", kMaxNesting));
    Dim result = accept("-") ? -factor() : primary();
    if (accept("**")) result = power(result, factor());
    --nesting_;
    return result;
  }

  Dim primary() {
    if (accept("(")) return enclosed(")");
    if (accept("'")) return enclosed("'");  // SymPy quotes the argument of Symbol and Float
    if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_[0])) != 0) return number();
    std::string name(word());
    if (name.empty()) refuse("expected a value");
    if (name == "True" || name == "true" || name == "False" || name == "false") return name.size() == 4 ? 1 : 0;
    if (accept("(")) return call(name);
    while (rest_.starts_with('[') || rest_.starts_with('.') || rest_.starts_with("()")) {
      name += rest_[0] == '.' ? word() : take_through(rest_[0] == '[' ? ']' : ')');
    }
    return resolve_(name);
  }

  Dim enclosed(std::string_view closing) {
    Dim result = disjunction();
    expect(closing);
    return result;
  }

  Dim number() {
    const char* const end = rest_.data() + rest_.size();
    int64_t integer = 0;
    double real = 0;
    const auto as_integer = std::from_chars(rest_.data(), end, integer);
    const auto as_real = std::from_chars(rest_.data(), end, real);
    // PyTorch's bound on a product of unbounded sizes passes 64 bits, and as a real it can still be compared.
    const bool is_integer = as_integer.ptr == as_real.ptr && as_integer.ec == std::errc();
    if (as_real.ec != std::errc()) refuse("a number is too large");
    take(as_real.ptr - rest_.data());
    return is_integer ? Dim(integer) : Dim::real(real);
  }

  Dim call(std::string_view name) {
    name.remove_prefix(name.rfind('.') + 1);  // math.floor, torch.sym_max
    Shape arguments{disjunction()};
    if (name == "Symbol" || name == "Float") {
      take_through(')');  // assumptions and precision
      return name == "Float" ? to_real(arguments[0]) : arguments[0];
    }
    while (accept(",")) arguments.push_back(disjunction());
    expect(")");
    if (auto found = unary_functions().find(name); found != unary_functions().end() && arguments.size() == 1) {
      return found->second(arguments[0]);
    }
    const auto found = binary_functions().find(name);
    if (found == binary_functions().end()) refuse(message("Kiln does not know the function {}", name));
    return std::accumulate(arguments.begin() + 1, arguments.end(), arguments[0], found->second);
  }

  std::string_view whole_;
  std::string_view rest_;
  const NameResolver& resolve_;
  int nesting_ = 0;
};

}  // namespace

Dim parse_dim(std::string_view text, const NameResolver& resolve) { return Parser(text, resolve).parse(); }

NameResolver symbol_resolver(const std::vector<Symbol>& symbols) {
  return [&symbols](const std::string& name) {
    for (int i = 0; i < std::ssize(symbols); ++i) {
      if (symbols[i].name == name) return Dim::symbol(i, symbols[i]);
    }
    fail<ShapeError>("The size '{}' is not declared.", name);
  };
}

}  // namespace kiln
