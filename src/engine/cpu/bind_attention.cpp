#include "engine/cpu/bind_layer.h"
#include "kernels/attention/attention_gradient.h"
#include "kernels/attention/cached_attention.h"

namespace kiln::engine::cpu {
namespace {

kernels::MatrixStack stack_of(const Array& array) {
  return {{array.strides.begin(), array.strides.end() - 2},
          *(array.strides.end() - 2),
          array.strides.back(),
          format_of(array.dtype)};
}

kernels::AttentionShape attention_shape(const OperatorStep& step, const BindContext& context, bool masked) {
  const Sizes& query = context[0].shape;
  return {.batch = {query.begin(), query.end() - 2},
          .queries = *(query.end() - 2),
          .keys = *(context[1].shape.end() - 2),
          .depth = query.back(),
          .value_depth = context[2].shape.back(),
          .scale = static_cast<float>(step.attributes.real("scale")),
          .causal = step.attributes.flag("causal"),
          .query = stack_of(context[0]),
          .key = stack_of(context[1]),
          .value = stack_of(context[2]),
          .mask = masked ? stack_of(context[3]) : kernels::MatrixStack(),
          .result = stack_of(context[masked ? 4 : 3]),
          .safe = !step.attributes.flag("unsafe"),
          .products = as_float(products_for(step.attributes, context))};
}

// The array after the operands is the result, or the incoming gradient.
kernels::AttentionCall call_of(const KernelArguments& arguments, bool masked) {
  return {arguments.at(0),
          arguments.at(1),
          arguments.at(2),
          masked ? arguments.at(3) : nullptr,
          arguments.at(masked ? 4 : 3),
          arguments.scratch};
}

BoundKernel bind_cached(const char* name, const kernels::AttentionShape& shape, bool masked,
                        const BindContext& context) {
  auto attention = std::make_shared<const kernels::CachedAttention>(shape, context.cpu());
  return {name, [attention, masked](const KernelArguments& arguments) { attention->run(call_of(arguments, masked)); },
          attention->scratch_bytes()};
}

}  // namespace

BoundKernel bind_attention(const OperatorStep& step, const BindContext& context) {
  const bool gives_sums = step.op == Op::AttentionLogSum;
  const bool masked = context.arrays.size() == (gives_sums ? 6 : 5);
  const kernels::AttentionShape shape = attention_shape(step, context, masked);
  if (!masked && !gives_sums && kernels::CachedAttention::streams(shape))
    return bind_cached("attention_rows", shape, false, context);
  auto attention = std::make_shared<kernels::Attention>(shape, context.cpu());
  const auto run = [attention, masked, gives_sums](const KernelArguments& arguments) {
    kernels::AttentionCall call = call_of(arguments, masked);
    if (gives_sums) call.log_sums = arguments.at(masked ? 5 : 4);
    attention->run(call);
  };
  return {
      attention->name(), run, attention->scratch_bytes(),
      2.0 * static_cast<double>(context[0].size() + context[masked ? 4 : 3].size()) * static_cast<double>(shape.keys)};
}

BoundKernel bind(const CachedAttentionStep& step, const BindContext& context) {
  return bind_cached("cached_attention", attention_shape(step, context, true), true, context);
}

BoundKernel bind_attention_gradient(const OperatorStep& step, const BindContext& context) {
  const bool masked = context.arrays.size() == 8;
  const size_t incoming = masked ? 4 : 3;
  const kernels::AttentionShape shape = attention_shape(step, context, masked);
  auto attention = std::make_shared<kernels::AttentionGradient>(
      shape,
      std::array{stack_of(context[incoming + 1]), stack_of(context[incoming + 2]), stack_of(context[incoming + 3])},
      context.cpu());
  const auto run = [attention, masked, incoming](const KernelArguments& arguments) {
    attention->run(call_of(arguments, masked),
                   {arguments.at(incoming + 1), arguments.at(incoming + 2), arguments.at(incoming + 3)});
  };
  return {attention->name() + "_gradient", run, attention->scratch_bytes(),
          static_cast<double>(6 * context[0].size() + 4 * context[incoming].size()) * static_cast<double>(shape.keys)};
}

}  // namespace kiln::engine::cpu
