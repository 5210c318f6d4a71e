#include "engine/cpu/bind_layer.h"

#include "engine/cpu/layer_shapes.h"
#include "engine/cpu/packed_weights.h"
#include "ir/quantized.h"
#include "kernels/gemm/panel_weights.h"
#include "kernels/gemm/transposed_gemm.h"

namespace kiln::engine::cpu {
namespace {

using kernels::Activation;

// A shallower product is often geometry that needs its precision, such as rotary angles.
constexpr int64_t kMinRoundedDepth = 16;

std::unique_ptr<kernels::Layer> plan_layer(const LayerStep& step, const BindContext& context,
                                           const kernels::LayerOptions& options) {
  const Array& result = context.arrays.back();
  if (step.experts >= 0) return plan_experts(experts_shape(context[0], context[1], result), options, context.cpu());
  if (step.input && step.op == Op::MatMul)
    return plan_convolution(rows_as_convolution(context[0], context[1]), options, context.cpu());
  switch (step.op) {
    case Op::MatMul: return plan_contraction(matmul_shape(context[0], context[1], result), options, context.cpu());
    case Op::Conv:
      return plan_convolution(conv_shape(step.attributes, context[0], context[1], result), options, context.cpu());
    case Op::ConvWeightGrad:
      return plan_weight_gradient(conv_shape(step.attributes, context[0], result, context[1]), options, context.cpu());
    default:
      return plan_transposed_convolution(transposed_conv_shape(step.attributes, context[0], context[1], result),
                                         options, context.cpu());
  }
}

// One row reads each weight once. A packing then pays only if it turns the matrix so that zero inputs skip rows, and
// the sums stay in L1.
bool streams_as_it_lies(const LayerStep& step, const BindContext& context) {
  constexpr int64_t kMostSums = 8192;
  const Array& result = context.arrays.back();
  if (step.op != Op::MatMul || step.weights.format != Format::Float32 || step.weights.scales >= 0) return false;
  return context[1].strides.back() == 1 || (*(context[1].strides.end() - 2) == 1 && result.size() > kMostSums);
}

// Three parts are as accurate as FMA.
int least_parts_for(const Attributes& attributes, const BindContext& context) {
  const int parts = context.settings.least_parts;
  return attributes.flag("exact") && parts > 0 ? 3 : parts;
}

Activation activation_of(std::optional<Op> op) {
  if (!op) return Activation::None;
  switch (*op) {
    case Op::Clamp: return Activation::Clamp;
    case Op::Sigmoid: return Activation::Sigmoid;
    case Op::Silu: return Activation::Silu;
    case Op::Gelu: return Activation::Gelu;
    case Op::GeluTanh: return Activation::GeluTanh;
    case Op::HardSwish: return Activation::HardSwish;
    default: fail<UnsupportedError>("No epilogue on the CPU has '{}'.", *op);
  }
}

kernels::Weights pack_weights(const LayerStep& step, const std::shared_ptr<const kernels::Layer>& layer,
                              const BindContext& context) {
  const WeightType& type = step.weights;
  kernels::Weights packed{context.packed(1, type.format, {layer, layer->packer()})};
  packed.derived = context.weights.derived(packed.values, *layer);
  const auto by_group = [&](int place) -> const std::byte* {
    if (place < 0 || type.group_size == 0) return nullptr;
    const Array& array = context[place];
    const Format format = format_of(array.dtype);
    return context.packed(place, format, kernels::group_packer(array.shape, array.strides, format, context.cpu()));
  };
  packed.scales = by_group(type.scales);
  packed.zero_points = by_group(type.zero_points);
  return packed;
}

// Whether the weights are a linear layer's, read the other way round, and so are best taken from that layer's packing.
// Groups that run along the columns, which the plan sees as one for each depth, can be read in no other way.
bool reads_transposed(const LayerStep& step, const BindContext& context) {
  constexpr int64_t kLeastWeights = int64_t{1} << 15;
  const Array& weights = context[1];
  if (step.op != Op::MatMul || step.experts >= 0 || step.input || weights.constant < 0) return false;
  if (step.weights.group_size > 0) return step.weights.group_size == 1;
  const PackedWeightCache::Uses uses = context.weights.uses_of(weights.constant);
  const Sizes shape(weights.shape.end() - 2, weights.shape.end());
  return uses.has_many_rows && uses.linear == std::pair(shape, step.weights.format) && weights.offset == 0 &&
         element_count(shape) >= kLeastWeights &&
         Sizes(weights.strides.end() - 2, weights.strides.end()) == Sizes{shape[1], 1};
}

std::pair<std::shared_ptr<const kernels::Layer>, kernels::Weights> plan_transposed(const LayerStep& step,
                                                                                   const BindContext& context,
                                                                                   kernels::LayerOptions options) {
  std::vector arrays(context.arrays.begin(), context.arrays.end());
  if (step.weights.group_size > 0) {
    Array& scales = arrays[step.weights.scales];
    options.weights.group_size = context[1].shape.back() / scales.shape[1];
    std::ranges::reverse(scales.shape);
    std::ranges::reverse(scales.strides);
  }
  const std::shared_ptr<const kernels::Layer> layer =
      plan_transposed_gemm(matmul_shape(context[0], context[1], arrays.back()), options, context.cpu());
  return {layer, pack_weights(step, layer, context.over(arrays))};
}

std::pair<std::shared_ptr<const kernels::Layer>, kernels::Weights> plan_and_pack(const LayerStep& step,
                                                                                 const BindContext& context,
                                                                                 const kernels::LayerOptions& options) {
  if (reads_transposed(step, context)) return plan_transposed(step, context, options);
  const std::shared_ptr<const kernels::Layer> layer = plan_layer(step, context, options);
  return {layer, options.prepacked ? pack_weights(step, layer, context) : kernels::Weights()};
}

}  // namespace

Format products_for(const Attributes& attributes, const BindContext& context) {
  if (attributes.flag("exact")) return Format::Float32;
  const Format own = products_in(attributes);
  return info(own).bits < info(context.settings.products).bits ? own : context.settings.products;
}

kernels::LayerOptions options_for(const LayerStep& step, const BindContext& context) {
  const WeightType& type = step.weights;
  const Array& result = context.arrays.back();
  const bool is_deep = flops_of(step, context) >= 2.0 * kMinRoundedDepth * static_cast<double>(result.size());
  kernels::LayerOptions options{.weights = {.format = type.format,
                                            .group_size = type.group_size,
                                            .has_zero_points = type.zero_points >= 0,
                                            .pair_sum = type.facts.pair_sum,
                                            .channel_sum = type.facts.channel_sum},
                                .products = is_deep ? products_for(step.attributes, context) : Format::Float32,
                                .least_parts = least_parts_for(step.attributes, context),
                                .input_zero_point = step.input ? std::optional(step.input->zero_point) : std::nullopt,
                                // Its transforms would leak rounding through a tap that is masked.
                                .winograd = context.settings.winograd && !type.facts.has_masked_taps,
                                .may_derive = !context.settings.low_memory};
  if (type.group_size > 0) options.weights.scale_format = format_of(context[type.scales].dtype);
  const int constant = step.op == Op::ConvWeightGrad ? -1 : context[1].constant;
  if (constant < 0) return options;
  const PackedWeightCache::Uses uses = context.weights.uses_of(constant);
  options.only_one_row = step.experts < 0 && !uses.has_many_rows && !uses.is_looked_up;
  options.prepacked = !options.only_one_row || !streams_as_it_lies(step, context);
  options.finite_weights = (options.only_one_row || step.op != Op::MatMul) && context.weights.is_finite(constant);
  // They would also turn an infinite weight's results into NaN.
  options.winograd &= options.finite_weights;
  return options;
}

kernels::LayerCall call_of(const LayerStep& step, size_t result, const KernelArguments& arguments,
                           const kernels::Weights& packed) {
  const auto array = [&](int place) { return place >= 0 ? arguments.at(place) : nullptr; };
  return {.x = arguments.at(0),
          .weights = packed.values != nullptr ? packed : kernels::Weights{arguments.at<std::byte>(1)},
          .y = arguments.at(result),
          .epilogue = {.bias = array(step.bias),
                       .addend = array(step.addend),
                       .activation = activation_of(step.activation),
                       .min = step.min,
                       .max = step.max,
                       .scale = step.scale >= 0 ? *array(step.scale) : 1,
                       .scales = step.weights.group_size == 0 ? array(step.weights.scales) : nullptr},
          .scratch = arguments.scratch,
          .upcoming = arguments.upcoming,
          .input_factors = step.input ? array(step.input->factors) : nullptr};
}

double flops_of(const LayerStep& step, const BindContext& context) {
  const Array& y = context.arrays.back();
  if (step.op == Op::MatMul) return 2.0 * static_cast<double>(y.size()) * static_cast<double>(context[0].shape.back());
  const Array& narrow = step.op == Op::Conv ? y : context[step.op == Op::ConvTranspose ? 0 : 1];
  const Array& weights = step.op == Op::ConvWeightGrad ? y : context[1];
  const int64_t pixels = narrow.size() / std::max<int64_t>(narrow.shape[1], 1);
  return 2.0 * static_cast<double>(pixels) * static_cast<double>(weights.size());
}

BoundKernel bind(const LayerStep& step, const BindContext& context) {
  const kernels::LayerOptions options = options_for(step, context);
  std::shared_ptr<const kernels::Layer> layer;
  kernels::Weights packed;
  std::tie(layer, packed) = plan_and_pack(step, context, options);
  const auto run = [&step, layer, packed, result = context.arrays.size() - 1, experts = context[1].shape[0],
                    rows = context[0].shape[0]](const KernelArguments& arguments) {
    kernels::LayerCall call = call_of(step, result, arguments, packed);
    if (step.experts >= 0) {
      call.experts = arguments.at<int64_t>(step.experts);
      require_in_range(
          std::all_of(call.experts, call.experts + rows, [&](int64_t i) { return i >= 0 && i < experts; }));
    }
    layer->run(call);
  };
  BoundKernel kernel{layer->name(), run, layer->scratch_bytes(), flops_of(step, context)};
  for (int thread = 0; options.prepacked && thread < context.cpu().threads(); ++thread)
    kernel.first_reads.push_back(layer->first_weights(packed, thread));
  return kernel;
}

}  // namespace kiln::engine::cpu
