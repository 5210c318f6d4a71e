#include "core/integers.h"
#include "import/rules.h"

namespace kiln::aten {
namespace {

Value per_channel(const AtenCall& call, std::string_view name, Value x, double fallback) {
  return spread(call.operand_or(name, x.dtype(), fallback), 1, x.rank());
}

struct Statistics {
  Value mean;
  Value variance;
  Dim count;
};

// The mean of a sixteenth of the elements, which lies within four standard deviations of the mean of all.
Value rough_mean(Value x, const Sizes& axes) {
  const auto length = [&](int64_t axis) { return x.size(axis).is_constant() ? x.size(axis).constant() : 0; };
  const auto longest = std::ranges::max_element(axes, {}, length);
  if (longest != axes.end() && length(*longest) > 1) x = slice(x, *longest, 0, divide_up(length(*longest), 16));
  return mean(x, axes);
}

// Both sums come from one pass. They are taken about a rough mean, so that a large mean cancels before it can swamp
// the variance.
Statistics statistics_of(Value x, const Sizes& axes) {
  const Value origin = rough_mean(detach(x), axes);
  Dim count = 1;
  for (int64_t axis : axes) count = count * x.size(axis);
  const Value shifted = x - origin;
  const Value total = sum(shifted, axes);
  const Value squares = sum(shifted * shifted, axes);
  const Value offset = total / count;
  return {origin + offset, maximum(squares / count - offset * offset, 0), count};
}

std::vector<Value> updated_running_statistics(const AtenCall& call, const Statistics& batch) {
  const double momentum = call.real_or("momentum", 0.1);
  if (!call.has("running_mean")) return {};
  const auto blend = [&](std::string_view name, Value fresh) {
    return flatten(per_channel(call, name, fresh, 0) * (1 - momentum) + mean(fresh, {0}) * momentum);
  };
  return {blend("running_mean", batch.mean), blend("running_var", batch.variance * batch.count / (batch.count - 1))};
}

// The functional forms return the new running statistics last, and the others write them.
Results normalize_channels(const AtenCall& call, bool own_statistics, bool across_batch) {
  if (product(call.self().shape()) == 0 && call.result_count() == 1)
    return ignoring(call, {"weight", "bias", "running_mean", "running_var", "momentum", "eps"});
  const Value x = widened(call.self());
  const Value weight = per_channel(call, "weight", x, 1);
  const Value bias = per_channel(call, "bias", x, 0);
  const double epsilon = call.real("eps");
  std::vector<Value> results;
  std::vector<Value> running;
  if (own_statistics) {
    Sizes axes = axis_range(2, x.rank());
    if (across_batch) axes.push_back(0);
    // One value for each channel has no variance, and PyTorch refuses it too.
    const Statistics batch = statistics_of(detach(x), axes);
    if (!batch.count.is_constant()) call.require_on_call(is_less(1, batch.count));
    const Value scale = rsqrt(batch.variance + epsilon);
    running = updated_running_statistics(call, batch);
    results = {call.graph().add(Op::Normalize, {x, batch.mean, scale, weight, bias}), batch.mean, scale};
  } else {
    call.ignore({"momentum"});
    const Value scale = weight * rsqrt(detach(per_channel(call, "running_var", x, 1)) + epsilon);
    const Value shift = bias - detach(per_channel(call, "running_mean", x, 0)) * scale;
    results = {x * scale + shift};
  }
  constexpr std::string_view kRunning[] = {"running_mean", "running_var"};
  const bool is_functional = call.result_count() > 4;
  for (size_t i = 0; !is_functional && i < running.size(); ++i) call.overwrite(kRunning[i], running[i]);
  // The lower-level forms also return statistics, which are empty in evaluation.
  for (size_t i = 0; i < call.result_count(); ++i) {
    const Type type = call.result_type(i);
    if (i == results.size()) results.push_back(full(call.graph(), type, 0));
    if (const size_t which = i + 2 - call.result_count(); is_functional && which < 2)
      results[i] = running.empty() ? call.tensor(kRunning[which]) : running[which];
    results[i] = reshape(cast(results[i], type.dtype), i == 0 ? x.shape() : type.shape);
  }
  results.resize(call.result_count());
  return results;
}

// With the statistics that the `native_` forms also return.
Results with_row_statistics(const AtenCall& call, Value result, Value rows, double epsilon) {
  if (call.result_count() == 1) return result;
  const Statistics row = statistics_of(widened(rows), {rows.rank() - 1});
  return {result, as_recorded(call, row.mean, 1), as_recorded(call, rsqrt(row.variance + epsilon), 2)};
}

Value normalized_rows(Value rows, Value weight, Value bias, double epsilon) {
  const auto row = [&](Value x) { return broadcast(flatten(x), {rows.size(-1)}); };
  return rows.graph().add(Op::LayerNorm, {rows, row(weight), row(bias)}, {{"epsilon", epsilon}});
}

Results layer_norm(const AtenCall& call) {
  const Value x = call.self();
  const int first = x.axis(-std::ssize(call.dims("normalized_shape")));
  Shape shape(x.shape().begin(), x.shape().begin() + first);
  shape.push_back(product(std::span(x.shape()).subspan(first)));
  const Value rows = reshape(x, shape);
  const double epsilon = call.real_or("eps", 1e-5);
  const Value result =
      normalized_rows(rows, call.operand_or("weight", x.dtype(), 1), call.operand_or("bias", x.dtype(), 0), epsilon);
  return with_row_statistics(call, reshape(result, x.shape()), detach(rows), epsilon);
}

Results group_norm(const AtenCall& call) {
  call.ignore({"N", "C", "HxW"});
  const Value x = call.self();
  const int64_t groups = call.integer(call.has("group") ? "group" : "num_groups");
  const Dim channels = floor_divide(x.size(1), groups);
  const Value rows = reshape(x, {x.size(0), groups, channels * product(x.shape().without_first(2))});
  const double epsilon = call.real_or("eps", 1e-5);
  const Value normal =
      normalized_rows(rows, scalar(x.graph(), x.dtype(), 1.0), scalar(x.graph(), x.dtype(), 0.0), epsilon);
  Value result = reshape(normal, x.shape()) * per_channel(call, "weight", x, 1);
  if (call.has("bias")) result = result + per_channel(call, "bias", x, 0);
  return with_row_statistics(call, result, rows, epsilon);
}

Results rms_norm(const AtenCall& call) {
  const Value x = widened(call.self());
  const Sizes axes = axis_range(x.axis(-std::ssize(call.dims("normalized_shape"))), x.rank());
  const double epsilon = call.real_or("eps", x.dtype() == DType::Float64 ? 0x1p-52 : 0x1p-23);
  return cast(x * rsqrt(mean(x * x, axes) + epsilon) * call.operand_or("weight", x.dtype(), 1), call.dtype());
}

Results weight_norm(const AtenCall& call) {
  const Value direction = call.tensor("v");
  Sizes axes = axis_range(0, direction.rank());
  if (const int64_t kept = call.integer_or("dim", 0); kept != -1) std::erase(axes, direction.axis(kept));
  return direction * (call.tensor("g") / absolute_power_sum(direction, 2, axes));
}

constexpr ImportRule kNormalizationRules[] = {
    {"batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats "
     "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional _batch_norm_no_update",
     [](const AtenCall& call) { return normalize_channels(call, call.flag_or("training", false), true); }},
    {"_batch_norm_with_update _batch_norm_with_update_functional",
     [](const AtenCall& call) { return normalize_channels(call, true, true); }},
    {"instance_norm",
     [](const AtenCall& call) { return normalize_channels(call, call.flag_or("use_input_stats", true), false); }},
    {"layer_norm native_layer_norm", layer_norm},
    in_float32("group_norm native_group_norm", group_norm),
    {"rms_norm", rms_norm},
    in_float32("_weight_norm", weight_norm),
};

}  // namespace

Rules normalization_rules() { return kNormalizationRules; }

}  // namespace kiln::aten
