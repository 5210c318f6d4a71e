#include "ir/windows.h"

#include "import/rules.h"

namespace kiln::aten {
namespace {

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

constexpr ImportRule kConvolutionRules[] = {
    {"conv1d conv2d conv3d convolution _convolution", convolution<false>},
    {"conv1d.padding conv2d.padding conv3d.padding", convolution<false, true>},
    {"conv_transpose1d conv_transpose2d.input conv_transpose3d.input", convolution<true>},
};

}  // namespace

Value batched(Value x, size_t spatial_rank) { return x.shape().size() == spatial_rank + 1 ? unsqueeze(x, 0) : x; }

Value like_input(const AtenCall& call, Value result) {
  return result.rank() > call.self().rank() ? squeeze(result, {0}) : result;
}

Shape recorded_extents(const AtenCall& call, size_t spatial_rank) {
  const Shape shape = call.result_type().shape;
  require<ShapeError>(shape.size() > spatial_rank, "its result has too few axes");
  return {shape.end() - static_cast<int64_t>(spatial_rank), shape.end()};
}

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

Rules convolution_rules() { return kConvolutionRules; }

}  // namespace kiln::aten
