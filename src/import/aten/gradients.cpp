// PyTorch's own backward operators, which a graph holds when the model differentiates something as it runs.
#include "import/rules.h"

namespace kiln::aten {
namespace {

Shape spatial_sizes(Value x) { return x.shape().without_first(2); }

// PyTorch leaves out the results that `output_mask` declines.
Results masked(const AtenCall& call, std::vector<Value> values) {
  call.ignore({"output_mask", "bias_sizes", "bias", "N", "C", "HxW"});
  for (size_t i = 0; i < values.size(); ++i) {
    if (call.has_result(i)) values[i] = as_recorded(call, values[i], i);
  }
  return values;
}

Sizes all_but(int axis, int rank) {
  Sizes axes = axis_range(0, rank);
  std::erase(axes, axis);
  return axes;
}

Results convolution_backward(const AtenCall& call) {
  const Value g = call.tensor("grad_output");
  const Value x = call.tensor("input");
  const Value weights = call.tensor("weight");
  const bool transposed = call.flag_or("transposed", false);
  const Attributes window = convolution_attributes(call, weights, transposed, false);
  return masked(call,
                {transposed ? call.graph().add(Op::Conv, {g, weights}, window)
                            : call.graph().add(Op::ConvTranspose, {g, weights}, window.with("size", spatial_sizes(x))),
                 call.graph().add(Op::ConvWeightGrad, {transposed ? g : x, transposed ? x : g},
                                  window.with("kernel", spatial_sizes(weights))),
                 sum(g, all_but(1, g.rank()))});
}

template <size_t kRank, bool kAdaptive>
Results average_pool_backward(const AtenCall& call) {
  const Value g = batched(call.tensor("grad_output"), kRank);
  const Attributes attributes =
      kAdaptive ? Attributes{{"adaptive", spatial_sizes(g)}} : average_pool_attributes(call, kRank);
  const Shape size = spatial_sizes(batched(call.tensor("self"), kRank));
  return as_recorded(call, call.graph().add(Op::AvgPoolGrad, {g}, attributes.with("size", size)));
}

template <size_t kRank>
Results max_pool_backward(const AtenCall& call) {
  call.ignore({"kernel_size", "stride", "padding", "dilation", "ceil_mode"});  // the indices say it all
  const auto flat = [&](std::string_view name) {
    const Value x = batched(call.tensor(name), kRank);
    return reshape(x, {x.size(0), x.size(1), product(spatial_sizes(x))});
  };
  const Value indices = check_index(flat("indices"), flat("self").size(2), false, "index");
  return as_recorded(call, scatter(full_like(flat("self"), 0), indices, flat("grad_output"), 2, true));
}

Results embedding_backward(const AtenCall& call) {
  const Type type = call.result_type();
  const Value indices = check_index(flatten(call.tensor("indices")), call.dim("num_weights"), false, "embedding index");
  Value g = reshape(call.tensor("grad_output"), {indices.size(0), type.shape.at(1)});
  if (call.flag_or("scale_grad_by_freq", false)) g = g / cast(frequencies(indices, type.shape[0]), g.dtype());
  g = where(unsqueeze(equal(indices, call.dim("padding_idx")), 1), 0, g);
  return put(full(call.graph(), type, 0), indices, g, 0, true);
}

// `weight` broadcasts against the input; the statistics are over `axes`, and its gradients over `shared`.
Results norm_backward(const AtenCall& call, const Shape& shape, Value weight, const Sizes& axes, const Sizes& shared) {
  Shape rows = shape;
  for (int64_t axis : axes) rows[axis] = 1;
  const Value g = reshape(call.tensor("grad_out"), shape);
  const Value scale = reshape(call.tensor("rstd"), rows);
  const Value normal = (reshape(call.tensor("input"), shape) - reshape(call.tensor("mean"), rows)) * scale;
  const Value inner = g * weight;
  return masked(call, {(inner - mean(inner, axes) - normal * mean(inner * normal, axes)) * scale,
                       sum(g * normal, shared), sum(g, shared)});
}

Results layer_norm_backward(const AtenCall& call) {
  const Value x = call.tensor("input");
  const int64_t first = x.rank() - std::ssize(call.dims("normalized_shape"));
  const Value weight = call.operand_or("weight", x.dtype(), 1);
  return norm_backward(call, x.shape(), weight, axis_range(first, x.rank()), axis_range(0, first));
}

Results gelu_backward(const AtenCall& call) {
  require<UnsupportedError>(call.text_or("approximate", "none") == "none", "it is the tanh form");  // which decomposes
  return call.tensor("grad_output") * unary(Op::GeluGrad, call.tensor("self"));
}

Results group_norm_backward(const AtenCall& call) {
  const Value x = call.tensor("input");
  const Shape shape{x.size(0), call.dim("group"), floor_divide(x.size(1), call.dim("group")),
                    product(spatial_sizes(x))};
  const Value weight = broadcast(call.operand_or("weight", x.dtype(), 1), {x.size(1)});
  return norm_backward(call, shape, reshape(weight, {shape[1], shape[2], 1}), {2, 3}, {0, 3});
}

constexpr ImportRule kGradientRules[] = {
    {"convolution_backward", convolution_backward},
    {"avg_pool2d_backward", average_pool_backward<2, false>},
    {"avg_pool3d_backward", average_pool_backward<3, false>},
    {"_adaptive_avg_pool2d_backward", average_pool_backward<2, true>},
    {"_adaptive_avg_pool3d_backward", average_pool_backward<3, true>},
    {"max_pool2d_with_indices_backward", max_pool_backward<2>},
    {"max_pool3d_with_indices_backward", max_pool_backward<3>},
    {"embedding_dense_backward", embedding_backward},
    in_float32("gelu_backward", gelu_backward),
    in_float32("silu_backward",
               [](const AtenCall& call) -> Results {
                 return call.tensor("grad_output") * unary(Op::SiluGrad, call.tensor("self"));
               }),
    in_float32("native_layer_norm_backward", layer_norm_backward),
    in_float32("native_group_norm_backward", group_norm_backward),
};

}  // namespace

Rules gradient_rules() { return kGradientRules; }

}  // namespace kiln::aten
