#include "engine/cpu/layer_shapes.h"

#include "ir/windows.h"

namespace kiln::engine::cpu {

kernels::Contraction matmul_shape(const Array& a, const Array& b, const Array& c) {
  const size_t row = c.shape.size() - 2;
  kernels::Contraction shape{.depth = {{a.shape.back(), a.strides.back(), b.strides[row]}},
                             .columns = {.size = c.shape.back(), .b = c.shape.back() == 1 ? 1 : b.strides.back()}};
  for (size_t axis = 0; axis <= row; ++axis) {
    const kernels::Axis loop{c.shape[axis], a.strides[axis], axis == row ? 0 : b.strides[axis], c.strides[axis]};
    (loop.b == 0 ? shape.rows : shape.batch).push_back(loop);
  }
  std::ranges::stable_sort(shape.rows, std::greater(), &kernels::Axis::c);
  return shape;
}

kernels::Contraction experts_shape(const Array& a, const Array& stack, const Array& c) {
  return {.batch = {{.size = stack.shape[0], .b = stack.strides[0]}},
          .rows = {{.size = a.shape[0], .a = a.strides[0], .c = c.strides[0]}},
          .depth = {{a.shape[2], a.strides[2], stack.strides[1]}},
          .columns = {.size = stack.shape[2], .b = stack.strides[2]}};
}

kernels::ConvShape rows_as_convolution(const Array& a, const Array& b) {
  const int64_t inputs = a.shape.back();
  const int64_t outputs = b.shape.back();
  const int64_t rows = a.size() / inputs;
  return {.batch = 1,
          .groups = 1,
          .inputs = inputs,
          .outputs = outputs,
          .axes = {{{}, {.input = rows, .output = rows, .x = inputs, .y = outputs}, {.x = inputs, .y = outputs}}},
          .x_channel = 1,
          .w_output = b.strides.back(),
          .w_input = *(b.strides.end() - 2)};
}

kernels::ConvShape conv_shape(const Attributes& attributes, const Array& x, const Array& weights, const Array& y) {
  const size_t rank = x.shape.size() - 2;
  const Window window = window_of(attributes, rank);
  const int64_t groups = attributes.integer("groups");
  kernels::ConvShape shape{.batch = x.shape[0],
                           .groups = groups,
                           .inputs = x.shape[1] / groups,
                           .outputs = y.shape[1] / groups,
                           .axes = {},
                           .x_batch = x.strides[0],
                           .x_channel = x.shape[1] == 1 ? 1 : x.strides[1],
                           .y_batch = y.strides[0],
                           .w_group = weights.shape[0] / groups * weights.strides[0],
                           .w_output = weights.strides[0],
                           .w_input = weights.strides[1]};
  for (size_t i = 0; i < rank; ++i) {
    const size_t axis = i + 2;
    shape.axes[i + 3 - rank] = {x.shape[axis],    y.shape[axis],         weights.shape[axis],
                                window.stride[i], window.dilation[i],    window.pad_before[i],
                                x.strides[axis],  weights.strides[axis], y.strides[axis]};
  }
  return shape;
}

kernels::ConvShape transposed_conv_shape(const Attributes& attributes, const Array& dy, const Array& weights,
                                         const Array& dx) {
  kernels::ConvShape shape = conv_shape(attributes, dy, weights, dx);
  std::swap(shape.w_output, shape.w_input);
  return shape;
}

}  // namespace kiln::engine::cpu
