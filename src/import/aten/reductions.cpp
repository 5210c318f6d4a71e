#include <cmath>

#include "import/rules.h"

namespace kiln::aten {

Value as_recorded(const AtenCall& call, Value x, size_t index) {
  call.ignore({"keepdim"});
  const Type type = call.result_type(index);
  return reshape(cast(x, type.dtype), type.shape);
}

// The root's slope at zero is infinite, but PyTorch gives a zero norm a zero gradient.
Value absolute_power_sum(Value x, double power, const Sizes& axes) {
  if (power == 0) return sum(cast(not_equal(x, 0), x.dtype()), axes);
  if (power == 1) return sum(abs(x), axes);
  if (std::isinf(power)) return reduce(power > 0 ? Op::Max : Op::Min, abs(x), axes);
  const Value is_zero = equal(x, 0);
  const Value terms =
      power == 2 ? x * x : where(is_zero, power > 0 ? 0 : HUGE_VAL, pow(abs(where(is_zero, 1, x)), power));
  const Value total = sum(terms, axes);
  const Value vanishes = equal(total, 0);
  const Value safe = where(vanishes, 1, total);
  return where(vanishes, power > 0 ? 0 : HUGE_VAL, power == 2 ? sqrt(safe) : pow(safe, 1 / power));
}

namespace {

Sizes reduced_axes(const AtenCall& call) {
  Sizes axes = call.integers("dim");
  return axes.empty() || call.self().rank() == 0 ? axis_range(0, call.self().rank()) : axes;
}

template <Op kOp>
Results reduction(const AtenCall& call) {
  return as_recorded(call, reduce(kOp, widened(cast(call.self(), call.dtype())), reduced_axes(call)));
}

template <bool kAll>
Results truth_reduction(const AtenCall& call) {
  const Value truths = cast(call.self(), DType::Bool);
  const Sizes axes = call.has("dim") && call.integers("dim").empty() ? Sizes() : reduced_axes(call);
  const Value counts = sum(cast(kAll ? ~truths : truths, DType::Float32), axes);
  return as_recorded(call, kAll ? equal(counts, 0) : counts > 0);
}

Value as_rows(const AtenCall& call) {
  return call.has("dim") && call.self().rank() > 0 ? call.self() : flatten(call.self());
}

template <Op kOp>
Results position(const AtenCall& call) {
  return as_recorded(call, along(kOp, as_rows(call), call.integer_or("dim", 0)));
}

template <Op kOp>
Results value_and_position(const AtenCall& call) {
  const Value positions = along(kOp, as_rows(call), call.integer("dim"));
  return {as_recorded(call, gather(as_rows(call), positions, call.integer("dim"))), as_recorded(call, positions, 1)};
}

template <Op kOp>
Results running(const AtenCall& call) {
  return as_recorded(call, along(kOp, cast(as_rows(call), call.dtype()), call.integer("dim")));
}

Value variance(const AtenCall& call) {
  const Value x = widened(call.self());
  const Sizes axes = reduced_axes(call);
  Dim count = 1;
  for (int64_t axis : axes) count = count * x.size(axis);
  // Centring again removes the rounding of a mean that dwarfs the spread.
  const Value shifted = x - detach(mean(x, axes));
  const Value centred = shifted - mean(shifted, axes);
  const double correction = call.real_or("correction", call.flag_or("unbiased", true) ? 1 : 0);
  return sum(centred * centred, axes) / maximum(scalar(x.graph(), x.dtype(), count) - correction, 0);
}

Value deviation(const AtenCall& call) {
  const Value square = variance(call);
  return where(equal(square, 0), 0, sqrt(where(equal(square, 0), 1, square)));
}

template <Value (*kSpread)(const AtenCall&)>
Results spread_and_mean(const AtenCall& call) {
  const Value spread = as_recorded(call, kSpread(call));
  if (call.result_count() == 1) return spread;
  return {spread, as_recorded(call, mean(call.self(), reduced_axes(call)), 1)};
}

Results log_sum_exp(const AtenCall& call) {
  const Value x = widened(cast(call.self(), call.dtype()));
  const Value top = detach(reduce(product(x.shape()) == 0 ? Op::Sum : Op::Max, x, reduced_axes(call)));
  const Value shift = where(equal(abs(top), HUGE_VAL), 0, top);
  return as_recorded(call, log(sum(exp(x - shift), reduced_axes(call))) + shift);
}

Results norm(const AtenCall& call) {
  const double power = call.real_or("ord", call.real_or("p", 2));
  return as_recorded(call, absolute_power_sum(widened(cast(call.self(), call.dtype())), power, reduced_axes(call)));
}

constexpr ImportRule kReductionRules[] = {
    {"sum sum.dim_IntList", reduction<Op::Sum>},
    {"prod prod.dim_int", reduction<Op::Prod>},
    {"amax max", reduction<Op::Max>},
    {"amin min", reduction<Op::Min>},
    {"mean mean.dim",
     [](const AtenCall& call) -> Results {
       return as_recorded(call, mean(cast(call.self(), call.dtype()), reduced_axes(call)));
     }},
    {"any any.dim any.dims", truth_reduction<false>},
    {"all all.dim all.dims", truth_reduction<true>},
    {"argmax", position<Op::ArgMax>},
    {"argmin", position<Op::ArgMin>},
    {"max.dim", value_and_position<Op::ArgMax>},
    {"min.dim", value_and_position<Op::ArgMin>},
    {"cumsum", running<Op::CumSum>},
    {"cumprod", running<Op::CumProd>},
    {"var var.dim var.correction var_mean var_mean.dim var_mean.correction", spread_and_mean<variance>},
    {"std std.dim std.correction std_mean std_mean.dim std_mean.correction", spread_and_mean<deviation>},
    {"logsumexp", log_sum_exp},
    {"linalg_vector_norm norm.Scalar norm.ScalarOpt_dim", norm},
};

}  // namespace

Rules reduction_rules() { return kReductionRules; }

}  // namespace kiln::aten
