// Complex tensors as pairs of real ones. A rule here returns both parts of each complex result.
#include "import/aten/complex.h"

#include <algorithm>
#include <array>
#include <bit>
#include <sstream>

namespace kiln::aten {

Complex complex_operand(const AtenCall& call, std::string_view name, DType dtype) {
  const Value real = call.operand(name, dtype);
  return {real, call.is_complex(name) ? std::optional(call.imaginary().operand(name, dtype)) : std::nullopt};
}

bool is_linear(const ImportRule& rule) {
  static const std::vector<const ImportRule*> linear = [] {
    std::istringstream names(
        "add.Tensor sub.Tensor rsub.Tensor neg where.self masked_fill.Scalar sum mean cumsum zeros copy tril triu cat "
        "stack repeat repeat_interleave.self_int flip roll pad index.Tensor index_put index_select index_add "
        "index_copy gather view squeeze reshape contiguous clone alias detach expand broadcast_tensors permute "
        "transpose.int numpy_T movedim.int slice.Tensor select.int narrow split.Tensor unbind.int diagonal unfold "
        "slice_scatter select_scatter as_strided");
    std::vector<const ImportRule*> rules;
    for (std::string name; names >> name;) rules.push_back(find_rule(full_name(name)).rule);
    return rules;
  }();
  return std::ranges::count(linear, &rule) > 0;
}

namespace {

Complex self_of(const AtenCall& call) { return complex_operand(call, "self", call.self().dtype()); }

Complex conjugate(const Complex& z) { return {z.real, z.imaginary ? std::optional(-*z.imaginary) : std::nullopt}; }

Value squared_length(const Complex& z) { return z.real * z.real + z.imaginary_or_zero() * z.imaginary_or_zero(); }

Value length_of(const Complex& z) { return hypotenuse(z.real, z.imaginary_or_zero()); }

Value angle_of(const Complex& z) { return binary(Op::Atan2, z.imaginary_or_zero(), z.real); }

Complex from_polar(Value length, Value angle) {
  return {length * unary(Op::Cos, angle), length * unary(Op::Sin, angle)};
}

Complex quotient(const Complex& a, const Complex& b) {
  if (!b.imaginary) return a.map([&](Value part) { return part / b.real; });
  // Dividing by the larger part first keeps the products within range.
  const Value top = detach(maximum(abs(b.real), abs(*b.imaginary)));
  const Complex unit = b.map([&](Value part) { return part / top; });
  return times(a, conjugate(unit)).map([&, square = squared_length(unit)](Value part) { return part / square / top; });
}

template <Complex (*kFormula)(const Complex&, const Complex&)>
Results combine_complex(const AtenCall& call) {
  return results_of(
      kFormula(complex_operand(call, "self", call.dtype()), complex_operand(call, "other", call.dtype())));
}

Results complex_power(const AtenCall& call) {
  const Complex z = self_of(call);
  const double exponent = call.real("exponent");
  return results_of(exponent == 2 ? times(z, z) : from_polar(pow(length_of(z), exponent), angle_of(z) * exponent));
}

Results matrix_product(const AtenCall& call) {
  const Complex other = complex_operand(call, call.has("mat2") ? "mat2" : "other", call.dtype());
  return results_of(multiply(self_of(call), other, multiply_matrices));
}

// Each choice of one part from every operand adds to the part that its power of i says.
Results complex_einsum(const AtenCall& call) {
  const std::array parts{call.tensors("tensors"), call.imaginary().tensors("tensors")};
  require<UnsupportedError>(parts[0].size() <= 4, "it has more than four complex operands");
  std::vector<Value> totals(2, full(call.graph(), call.result_type(), 0));
  for (unsigned choice = 0; choice < 1U << parts[0].size(); ++choice) {
    std::vector<Value> operands;
    for (size_t i = 0; i < parts[0].size(); ++i) operands.push_back(parts[choice >> i & 1][i]);
    const int power = std::popcount(choice) % 4;
    totals[power % 2] = binary(power < 2 ? Op::Add : Op::Sub, totals[power % 2], einsum(call, operands));
  }
  return totals;
}

Results from_pairs(const AtenCall& call) {
  return {squeeze(slice(call.self(), -1, 0, 1), {-1}), squeeze(slice(call.self(), -1, 1, 1), {-1})};
}

Results from_parts(const AtenCall& call) {
  const Shape shape = call.result_type().shape;
  return {broadcast(call.tensor("real"), shape), broadcast(call.tensor("imag"), shape)};
}

Results ones(const AtenCall& call) {
  call.ignore({"self"});
  return results_of(Complex{full(call.graph(), call.result_type(), 1)});
}

using enum Aliasing;

constexpr ImportRule kComplexRules[] = {
    {"view_as_complex", from_pairs, Detached},
    {"view_as_real", [](const AtenCall& call) -> Results { return as_pairs(self_of(call)); }, Detached},
    {"real", [](const AtenCall& call) -> Results { return call.self(); }, Detached},
    {"imag", [](const AtenCall& call) -> Results { return self_of(call).imaginary_or_zero(); }, Detached},
    {"conj _conj", [](const AtenCall& call) { return results_of(conjugate(self_of(call))); }, Detached},
    {"conj_physical _conj_physical", [](const AtenCall& call) { return results_of(conjugate(self_of(call))); }},
    {"complex", from_parts},
    {"polar", [](const AtenCall& call) { return results_of(from_polar(call.tensor("abs"), call.tensor("angle"))); }},
    {"ones ones_like new_ones", ones},
    {"abs absolute", [](const AtenCall& call) -> Results { return length_of(self_of(call)); }},
    {"angle", [](const AtenCall& call) -> Results { return angle_of(self_of(call)); }},
    {"mul.Tensor mul.Scalar", combine_complex<times>},
    {"div.Tensor div.Scalar true_divide.Tensor", combine_complex<quotient>},
    {"reciprocal",
     [](const AtenCall& call) { return results_of(quotient({full_like(call.self(), 1)}, self_of(call))); }},
    {"square", [](const AtenCall& call) { return results_of(times(self_of(call), self_of(call))); }},
    {"pow.Tensor_Scalar", complex_power},
    {"sqrt",
     [](const AtenCall& call) {
       return results_of(from_polar(sqrt(length_of(self_of(call))), angle_of(self_of(call)) * 0.5));
     }},
    {"exp",
     [](const AtenCall& call) { return results_of(from_polar(exp(call.self()), self_of(call).imaginary_or_zero())); }},
    {"log", [](const AtenCall& call) -> Results { return {log(length_of(self_of(call))), angle_of(self_of(call))}; }},
    {"matmul mm bmm", matrix_product},
    {"einsum", complex_einsum},
};

}  // namespace

Rules complex_rules() { return kComplexRules; }

}  // namespace kiln::aten
