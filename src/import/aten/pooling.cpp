#include "import/rules.h"
#include "ir/windows.h"

namespace kiln::aten {
namespace {

Attributes pool_attributes(const AtenCall& call, size_t rank) {
  Shape kernel = call.dims("kernel_size");
  if (kernel.size() == 1) kernel.resize(rank, kernel[0]);
  Sizes stride = call.per_axis("stride", rank, 0);
  if (call.integers("stride").empty()) stride = call.per_axis("kernel_size", rank, 0);
  const Sizes padding = call.per_axis("padding", rank, 0);
  return attributes_of({stride, call.per_axis("dilation", rank, 1), padding, padding})
      .with("kernel", kernel)
      .with("ceil", flag(call.flag_or("ceil_mode", false)));
}

Results maxima(const AtenCall& call, size_t rank, const Attributes& attributes) {
  const Value x = batched(call.self(), rank);
  const Value result = like_input(call, call.graph().add(Op::MaxPool, {x}, attributes));
  if (call.result_count() == 1) return result;
  return {result, like_input(call, call.graph().add(Op::MaxPoolIndex, {x}, attributes))};
}

template <size_t kRank>
Results max_pool(const AtenCall& call) {
  return maxima(call, kRank, pool_attributes(call, kRank));
}

template <size_t kRank>
Results adaptive_max_pool(const AtenCall& call) {
  return maxima(call, kRank, {{"adaptive", recorded_extents(call, kRank)}});
}

template <size_t kRank>
Results average_pool(const AtenCall& call) {
  const Attributes attributes = average_pool_attributes(call, kRank);
  const Value x = cast(batched(call.self(), kRank), is_floating(call.dtype()) ? call.dtype() : DType::Float64);
  if (call.dtype() == DType::Int64)
    require_true(abs(x) * product(attributes.dims("kernel")) < 0x1p53,
                 "Average pooling is given integers whose sum may pass 2^53");
  return like_input(call, cast(call.graph().add(Op::AvgPool, {x}, attributes), call.dtype()));
}

template <size_t kRank>
Results adaptive_average_pool(const AtenCall& call) {
  const Value x = batched(call.self(), kRank);
  const Shape extents = recorded_extents(call, kRank);
  if (call.result_type().shape == call.self().shape()) return call.self();
  if (product(extents) == 1) return like_input(call, mean(x, axis_range(2, x.rank())));
  return like_input(call, call.graph().add(Op::AvgPool, {x}, {{"adaptive", extents}}));
}

constexpr ImportRule kPoolingRules[] = {
    {"max_pool1d max_pool1d_with_indices", max_pool<1>},
    {"max_pool2d max_pool2d_with_indices", max_pool<2>},
    {"max_pool3d max_pool3d_with_indices", max_pool<3>},
    {"adaptive_max_pool1d", adaptive_max_pool<1>},
    {"adaptive_max_pool2d", adaptive_max_pool<2>},
    {"adaptive_max_pool3d", adaptive_max_pool<3>},
    {"avg_pool1d", average_pool<1>},
    {"avg_pool2d", average_pool<2>},
    {"avg_pool3d", average_pool<3>},
    {"adaptive_avg_pool1d", adaptive_average_pool<1>},
    {"adaptive_avg_pool2d _adaptive_avg_pool2d", adaptive_average_pool<2>},
    {"adaptive_avg_pool3d _adaptive_avg_pool3d", adaptive_average_pool<3>},
};

}  // namespace

Attributes average_pool_attributes(const AtenCall& call, size_t rank) {
  const Attributes attributes =
      pool_attributes(call, rank).with("count_padding", flag(call.flag_or("count_include_pad", true)));
  return call.has("divisor_override") ? attributes.with("divisor", call.integer("divisor_override")) : attributes;
}

Rules pooling_rules() { return kPoolingRules; }

}  // namespace kiln::aten
