// Convolution, pooling and resizing.
#include "ir/windows.h"

#include <cmath>

#include "import/rules.h"
#include "ir/expansions.h"

namespace kiln::aten {
namespace {

Value like_input(const AtenCall& call, Value result) {
  return result.rank() > call.self().rank() ? squeeze(result, {0}) : result;
}

Shape recorded_extents(const AtenCall& call, size_t spatial_rank) {
  const Shape shape = call.result_type().shape;
  require<ShapeError>(shape.size() > spatial_rank, "its result has too few axes");
  return {shape.end() - static_cast<int64_t>(spatial_rank), shape.end()};
}

// Output padding may reach beyond every window, where the result is zero.
Value transposed_convolution(Value x, Value weights, const Attributes& attributes, Shape size) {
  Sizes pad_after = attributes.integers("pad_after");
  Shape beyond(x.rank(), 0);
  for (size_t axis = 0; axis < size.size(); ++axis) {
    beyond.at(axis + 2) = max(-Dim(pad_after[axis]), 0);
    size[axis] = size[axis] - beyond[axis + 2];
    pad_after[axis] = std::max<int64_t>(pad_after[axis], 0);
  }
  const Value reached =
      x.graph().add(Op::ConvTranspose, {x, weights}, attributes.with("pad_after", pad_after).with("size", size));
  return pad(reached, Shape(x.rank(), 0), beyond, 0);
}

template <bool kTransposed, bool kNamedPadding = false>
Results convolution(const AtenCall& call) {
  const Value weights = call.tensor("weight");
  const size_t rank = weights.axis(2) > 0 ? weights.rank() - 2 : 0;
  const Value x = batched(call.self(), rank);
  const bool transposed = call.flag_or("transposed", kTransposed);
  call.ignore({"benchmark", "deterministic", "allow_tf32"});
  const Attributes attributes = convolution_attributes(call, weights, transposed, kNamedPadding);
  Value result = transposed ? transposed_convolution(x, weights, attributes, recorded_extents(call, rank))
                            : call.graph().add(Op::Conv, {x, weights}, attributes);
  if (call.has("bias")) result = result + spread(call.tensor("bias"), 1, result.rank());
  return like_input(call, result);
}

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

// Where a fractional scale leaves a size the same or doubles it, PyTorch's kernel for channels-last images picks
// other pixels than its general one does. Which of them runs depends on a layout that Kiln does not keep.
void require_one_reading(const AtenCall& call, const Shape& size, int axis) {
  const Shape input = call.self().shape();
  if (size.size() == 1) return;
  const auto is_times = [&](int64_t factor) {
    return Dim::apply(Dim::Function::Equal, size[axis - 2], input[axis] * factor);
  };
  const Dim is_general = 1 - nearest_ignores_scale(input, size, axis);
  const Dim is_ambiguous =
      min(min(is_less(3, input[1]), is_less(1, input[axis])), min(is_general, max(is_times(1), is_times(2))));
  if (is_ambiguous != 1) return call.require_on_call(1 - is_ambiguous);
  require_true(scalar(call.graph(), DType::Bool, 0.0),
               "PyTorch's nearest resizing by this fraction depends on the memory layout (give the size instead)");
}

Results resize(const AtenCall& call, const std::string& mode) {
  if (call.dtype() == DType::UInt8 && call.self().rank() == 4 && !mode.starts_with("nearest"))
    return resize_bytes(call, mode == "cubic", false);
  const size_t rank = call.self().axis(2) > 0 ? call.self().rank() - 2 : 0;
  std::vector<double> scales{call.real_or("scales_d", 0), call.real_or("scales_h", 0),
                             call.real_or("scales_w", call.real_or("scales", 0))};
  scales.erase(scales.begin(), scales.end() - std::min<int64_t>(static_cast<int64_t>(rank), 3));
  if (call.has("scale_factors")) scales = call.reals("scale_factors");
  for (int axis = 0; mode == "nearest" && axis < std::ssize(scales); ++axis) {  // for targets that resize by themselves
    const bool is_fraction = scales[axis] != std::floor(scales[axis]);
    if (is_fraction && scales[axis] > 1) require_one_reading(call, recorded_extents(call, rank), axis + 2);
    if (is_fraction && nearest_ignores_scale(call.self().shape(), recorded_extents(call, rank), axis + 2) == 1)
      scales[axis] = 0;
  }
  return call.graph().add(Op::Resize, {call.self()},
                          {{"mode", mode},
                           {"size", recorded_extents(call, rank)},
                           {"scales", scales},
                           {"align_corners", flag(call.flag_or("align_corners", false))}});
}

constexpr ImportRule kConvolutionRules[] = {
    {"conv1d conv2d conv3d convolution _convolution", convolution<false>},
    {"conv1d.padding conv2d.padding conv3d.padding", convolution<false, true>},
    {"conv_transpose1d conv_transpose2d.input conv_transpose3d.input", convolution<true>},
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
    {"upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_nearest1d upsample_nearest2d "
     "upsample_nearest3d",
     [](const AtenCall& call) { return resize(call, "nearest"); }},
    {"_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec "
     "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
     [](const AtenCall& call) { return resize(call, "nearest-exact"); }},
    {"upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_linear1d upsample_bilinear2d "
     "upsample_trilinear3d",
     [](const AtenCall& call) { return resize(call, "linear"); }},
    {"upsample_bicubic2d.vec upsample_bicubic2d", [](const AtenCall& call) { return resize(call, "cubic"); }},
};

}  // namespace

Value batched(Value x, size_t spatial_rank) { return x.shape().size() == spatial_rank + 1 ? unsqueeze(x, 0) : x; }

Attributes convolution_attributes(const AtenCall& call, Value weights, bool transposed, bool names_padding) {
  const size_t rank = weights.axis(2) > 0 ? weights.rank() - 2 : 0;
  Window window{call.per_axis("stride", rank, 1), call.per_axis("dilation", rank, 1), Sizes(rank), Sizes(rank)};
  if (!names_padding) {
    window.pad_before = window.pad_after = call.per_axis("padding", rank, 0);
  } else if (call.text_or("padding", "valid") == "same") {
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t total = ((weights.shape()[axis + 2] - 1) * window.dilation[axis]).constant();
      window.pad_before[axis] = total / 2;
      window.pad_after[axis] = total - total / 2;
    }
  }
  const Sizes extra = call.per_axis("output_padding", rank, 0);
  for (size_t axis = 0; transposed && axis < rank; ++axis) {
    if (extra[axis] >= window.stride[axis])
      window.pad_after[axis] = (Dim(window.pad_after[axis]) - extra[axis]).constant();
  }
  return attributes_of(window).with("groups", call.integer_or("groups", 1));
}

Attributes average_pool_attributes(const AtenCall& call, size_t rank) {
  const Attributes attributes =
      pool_attributes(call, rank).with("count_padding", flag(call.flag_or("count_include_pad", true)));
  return call.has("divisor_override") ? attributes.with("divisor", call.integer("divisor_override")) : attributes;
}

Rules convolution_rules() { return kConvolutionRules; }

}  // namespace kiln::aten
