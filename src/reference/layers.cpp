#include <cmath>
#include <limits>

#include "ir/windows.h"
#include "reference/operators.h"

namespace kiln::reference {
namespace {

Sizes spatial_part(const Sizes& shape) { return {shape.begin() + 2, shape.end()}; }

Sizes coordinates_of(int64_t index, const Sizes& shape) {
  Sizes coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) coordinates[axis] = index % shape[axis];
  return coordinates;
}

// For each matrix of the result, which of the operand's matrices it uses.
Sizes matrix_indices(const Tensor& operand, const Tensor& result) {
  const Sizes batch(result.shape().begin(), result.shape().end() - 2);
  return all_offsets(batch, broadcast_strides({operand.shape().begin(), operand.shape().end() - 2}, batch.size()));
}

template <class Number>
void multiply_matrices(const Call& call) {
  const int64_t rows = call.result.shape()[call.result.rank() - 2];
  const int64_t columns = call.result.shape().back();
  const int64_t depth = call[0].shape().back();
  const std::vector<Number> a = elements_of<Number>(call[0]);
  const std::vector<Number> b = elements_of<Number>(call[1]);
  const Sizes a_matrix = matrix_indices(call[0], call.result);
  const Sizes b_matrix = matrix_indices(call[1], call.result);
  std::vector<Number> c(call.result.size());
  for (int64_t row = 0; row < std::ssize(a_matrix) * rows; ++row) {
    for (int64_t k = 0; k < depth; ++k) {
      const Number left = a[(a_matrix[row / rows] * rows + row % rows) * depth + k];
      const Number* right = &b[(b_matrix[row / rows] * depth + k) * columns];
      Number* sums = &c[row * columns];
      for (int64_t j = 0; j < columns; ++j) sums[j] = plus(sums[j], times(left, right[j]));
    }
  }
  call.store(c);
}

// One product of a convolution, as positions within one channel of each of its three tensors.
struct Link {
  int64_t input;
  int64_t tap;
  int64_t output;
};

std::vector<Link> links_of(const Window& window, const Sizes& input, const Sizes& kernel, const Sizes& output) {
  std::vector<Link> links;
  for (int64_t position = 0; position < element_count(output); ++position) {
    const Sizes at = coordinates_of(position, output);
    for (int64_t tap = 0; tap < element_count(kernel); ++tap) {
      const Sizes within = coordinates_of(tap, kernel);
      int64_t source = 0;
      bool inside = true;
      for (size_t axis = 0; axis < input.size(); ++axis) {
        const int64_t i =
            at[axis] * window.stride[axis] + within[axis] * window.dilation[axis] - window.pad_before[axis];
        inside = inside && i >= 0 && i < input[axis];
        source = inside ? source * input[axis] + i : 0;
      }
      if (inside) links.push_back({source, tap, position});
    }
  }
  return links;
}

// The positions within a channel that one pooled element reads, and what its average divides by.
struct PoolWindow {
  Sizes positions{0};
  double divisor = 1;
};

std::vector<PoolWindow> pool_windows(const Attributes& attributes, const Sizes& input, const Sizes& output) {
  const auto spans = pool_spans(attributes, input, output);
  std::vector<PoolWindow> windows(element_count(spatial_part(output)));
  for (int64_t index = 0; index < std::ssize(windows); ++index) {
    const Sizes at = coordinates_of(index, spatial_part(output));
    for (size_t axis = 0; axis < spans.size(); ++axis) {
      const PoolSpan& span = spans[axis][at[axis]];
      Sizes positions;
      for (int64_t outer : windows[index].positions) {
        for (int64_t i = 0; i < span.count; ++i)
          positions.push_back(outer * input[axis + 2] + span.first + i * span.step);
      }
      windows[index] = {positions, windows[index].divisor * static_cast<double>(span.divisor)};
    }
  }
  return windows;
}

// As in PyTorch: the first of equals, but the last NaN. -1 for a window that lies wholly in the padding.
template <class Number>
int64_t winner(const PoolWindow& window, const Number* channel) {
  int64_t best = -1;
  for (int64_t position : window.positions) {
    if (best < 0 || channel[position] > channel[best] || std::isnan(channel[position])) best = position;
  }
  return best;
}

template <class Number>
void pool(const Call& call) {
  const bool backward = call.op == Op::MaxPoolGrad || call.op == Op::AvgPoolGrad;
  const Sizes& wide = backward ? call.result.shape() : call[0].shape();
  const Sizes& narrow = backward ? call.operands.back().shape() : call.result.shape();
  const std::vector<PoolWindow> windows = pool_windows(call.attributes, wide, narrow);
  const std::vector<Number> x = elements_of<Number>(call[0]);
  const std::vector<Number> dy = elements_of<Number>(call.operands.back());
  std::vector<Number> result(call.result.size());
  using Limits = std::numeric_limits<Number>;
  const Number nothing = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  const int64_t channel_size = element_count(spatial_part(wide));
  for (int64_t i = 0; i < element_count(narrow); ++i) {
    const PoolWindow& window = windows[i % windows.size()];
    const int64_t start = i / std::ssize(windows) * channel_size;
    if (call.op == Op::AvgPool || call.op == Op::AvgPoolGrad) {
      const auto divisor = static_cast<Number>(window.divisor);
      for (int64_t position : window.positions)
        result[backward ? start + position : i] += backward ? dy[i] / divisor : x[start + position];
      if (!backward && !window.positions.empty()) result[i] /= divisor;
      continue;
    }
    const int64_t best = winner(window, &x[start]);
    if (call.op == Op::MaxPool) result[i] = best < 0 ? nothing : x[start + best];
    if (call.op == Op::MaxPoolIndex) result[i] = static_cast<Number>(best);
    if (call.op == Op::MaxPoolGrad && best >= 0) result[start + best] += dy[i];
  }
  call.store(result);
}

}  // namespace

void matmul(const Call& call) {
  with_number_type(call.result.dtype(), [&]<class Number>(Number) { multiply_matrices<Number>(call); });
}

// The three operators are one sum over the same links, each solving for a different tensor.
void convolution(const Call& call) {
  const Tensor& x = call.op == Op::ConvTranspose ? call.result : call[0];
  const Tensor& w = call.op == Op::ConvWeightGrad ? call.result : call[1];
  const Tensor& y = call.op == Op::Conv ? call.result : call[call.op == Op::ConvTranspose ? 0 : 1];
  const auto load = [&](const Tensor& tensor) {
    return &tensor == &call.result ? std::vector<double>(tensor.size()) : elements_of<double>(tensor);
  };
  std::vector<double> xs = load(x);
  std::vector<double> ws = load(w);
  std::vector<double> ys = load(y);
  const std::vector<Link> links = links_of(window_of(call.attributes, x.rank() - 2), spatial_part(x.shape()),
                                           spatial_part(w.shape()), spatial_part(y.shape()));
  const auto channel = [](std::vector<double>& values, const Tensor& tensor, int64_t first, int64_t second) {
    return values.data() + (first * tensor.shape()[1] + second) * element_count(spatial_part(tensor.shape()));
  };
  const int64_t outputs = w.shape()[0];
  for (int64_t plane = 0; plane < x.shape()[0] * outputs; ++plane) {
    const int64_t group = plane % outputs / (outputs / call.attributes.integer("groups"));
    for (int64_t input = 0; input < w.shape()[1]; ++input) {
      double* xc = channel(xs, x, plane / outputs, group * w.shape()[1] + input);
      double* wc = channel(ws, w, plane % outputs, input);
      double* yc = channel(ys, y, plane / outputs, plane % outputs);
      for (const Link& link : links) {
        if (call.op == Op::Conv) yc[link.output] += xc[link.input] * wc[link.tap];
        if (call.op == Op::ConvTranspose) xc[link.input] += yc[link.output] * wc[link.tap];
        if (call.op == Op::ConvWeightGrad) wc[link.tap] += xc[link.input] * yc[link.output];
      }
    }
  }
  call.store(call.op == Op::Conv ? ys : call.op == Op::ConvTranspose ? xs : ws);
}

void pooling(const Call& call) {
  with_number_type(call[0].dtype(), [&]<class Number>(Number) { pool<Number>(call); });
}

}  // namespace kiln::reference
