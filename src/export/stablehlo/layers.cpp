// Matrix products, convolutions and pooling.
#include "export/common/channels_last.h"
#include "export/common/decompositions.h"
#include "export/stablehlo/fusion.h"
#include "export/stablehlo/quantization.h"
#include "export/stablehlo/translator.h"
#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

// One entry for each axis of channels-last data.
Sizes around(Sizes spatial, int64_t other) {
  spatial.insert(spatial.begin(), other);
  spatial.push_back(other);
  return spatial;
}

std::string pairs_text(const Sizes& before, const Sizes& after) {
  std::vector<Sizes> pairs;
  for (size_t i = 0; i < before.size(); ++i) pairs.push_back({before[i], after[i]});
  return to_text(pairs);
}

// A layer's operands, as bytes if both have been widened from them. Their sums are then int32.
std::array<Value, 2> factors_of(Value a, Value b, const Dim& depth) {
  const std::optional<Value> left = before_widening(a);
  const std::optional<Value> right = before_widening(b);
  const bool are_bytes = left && right && left->dtype() == DType::Int8 && right->dtype() == DType::Int8;
  return are_bytes && depth.bounds().max <= kMaxIntegerDepth ? std::array{*left, *right} : std::array{a, b};
}

Type sums_of(Value factor, const Type& result) {
  return {factor.dtype() == DType::Int8 ? DType::Int32 : result.dtype, result.shape};
}

}  // namespace

// IREE's constant evaluation leaves a lone conversion from fewer bits alone, but would widen the file's weights for
// any arithmetic after it. So only a layer may see that they are constant.
Slot Translator::layer_operand(Value x) {
  const std::optional<Value> narrow = before_widening(x);
  return narrow && is_constant_view(*narrow) ? converted(slot(*narrow), x.type()) : unsliced(x);
}

Slot Translator::product_of(Value x) {
  const int rank = x.rank();
  const Value b = x.operand(1);
  const bool is_swapped = swaps_last_axes(b);
  const Sizes batch = axis_range(0, rank - 2);
  std::vector<Slot> factors;
  const std::array given = factors_of(x.operand(0), is_swapped ? b.operand(0) : b, b.size(-2));
  for (const Value factor : given) {
    const bool is_computed = info(factor.op()).kind != OpKind::Source && !is_constant_view(factor);
    // IREE fails to compile the packing of a dynamic factor together with what computes it.
    // It also takes a widened byte or truth value for a signed one.
    const bool stays_apart = !is_static(factor.shape()) || !is_floating(x.dtype()) || follows_reduction(factor) ||
                             is_spread(factor) || follows_stored_mask(factor) || (is_batched(x) && is_computed);
    factors.push_back(stays_apart ? apart(factor) : layer_operand(factor));
  }
  const Slot sums = function_.apply("stablehlo.dot_general", factors,
                                    message(", batching_dims = {} x {}, contracting_dims = [{}] x [{}]", batch, batch,
                                            rank - 1, is_swapped ? rank - 1 : rank - 2),
                                    sums_of(given[0], x.type()));
  return converted(sums, x.type());
}

Slot Translator::convolution(Value layer, const Type& type) {
  const Window window = window_of(layer.attributes(), 2);
  const auto [data, weights] = factors_of(channels_last_data(layer), permute(layer.operand(1), {2, 3, 1, 0}),
                                          product(layer.operand(1).shape().without_first(1)));
  const std::vector<Slot> operands{slot(data), layer_operand(weights)};
  const std::string sums = tensor_text(sums_of(data, type));
  const Slot result = function_.add(
      sums,
      message("stablehlo.convolution({}) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {{stride = "
              "{}, pad = {}, rhs_dilate = {}}} {{batch_group_count = 1 : i64, feature_group_count = {} : i64}} : "
              "({}) -> {}",
              Function::names(operands), window.stride, pairs_text(window.pad_before, window.pad_after),
              window.dilation, layer.attributes().integer("groups"), function_.types(operands), sums));
  return converted(result, type);
}

Slot Translator::pool(Value layer, const Type& type) {
  const Op op = layer.op() == Op::MaxPool ? Op::Max : Op::Sum;
  const Window window = window_of(layer.attributes(), 2);
  const Shape& kernel = layer.attributes().dims("kernel");
  const Slot result = function_.apply_generic(
      "stablehlo.reduce_window",
      {slot(channels_last_data(layer)), slot(neutral_element(layer.graph(), op, type.dtype))},
      message("<{{window_dimensions = {}, window_strides = {}, window_dilations = {}, padding = dense<{}> : "
              "tensor<4x2xi64>}}> {}",
              array_text(around(evaluate(kernel, {}), 1)), array_text(around(window.stride, 1)),
              array_text(around(window.dilation, 1)),
              pairs_text(around(window.pad_before, 0), around(window.pad_after, 0)), combiner(op, type.dtype)),
      type);
  if (op == Op::Max) return result;
  const Slot count = slot(full(layer.graph(), type, product(kernel).evaluate_real({})));
  return function_.apply(name_of(Op::Div), {result, count}, "", type);
}

}  // namespace kiln::stablehlo
