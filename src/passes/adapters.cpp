#include "passes/adapters.h"

#include <algorithm>

#include "core/elements.h"
#include "core/interrupt.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"

namespace kiln {
namespace {

bool is_linear(Value x) { return x.op() == Op::MatMul && x.operand(1).rank() == 2; }

// Whether it has its operand's rows, in their order and up to rounding.
bool keeps_rows(Value x) {
  if (x.op() == Op::Cast) return is_floating(x.dtype()) && is_floating(x.operand(0).dtype());
  return x.op() == Op::Reshape && x.rank() > 0 && x.operand(0).rank() > 0 && x.size(-1) == x.operand(0).size(-1);
}

Value rows_of(Value x) {
  while (keeps_rows(x)) x = x.operand(0);
  return x;
}

// A product with one number, as the other factor and that number.
std::optional<std::pair<Value, Value>> as_scaled(Op op, std::span<const Value> operands) {
  for (size_t side = 0; op == Op::Mul && side < 2; ++side) {
    if (operands[1 - side].rank() == 0 && uniform_value(operands[1 - side]))
      return std::pair(operands[side], operands[1 - side]);
  }
  return std::nullopt;
}

Value without_scale(Value x, double& scale) {
  x = rows_of(x);
  const auto scaled = x.op() == Op::Mul ? as_scaled(x.op(), std::array{x.operand(0), x.operand(1)}) : std::nullopt;
  if (!scaled) return x;
  scale *= uniform_value(scaled->second).value();
  return rows_of(scaled->first);
}

struct AdaptedLayer {
  /// From the sum's operand down to the layer's product: casts, reshapes and biases, each the first operand of the
  /// last.
  std::vector<Value> path;
  Value down;
  Value up;
  double scale = 1;
};

std::optional<AdaptedLayer> adapted_layer(Value base, Value update) {
  if (base.type() != update.type() || !is_floating(base.dtype())) return std::nullopt;
  AdaptedLayer layer{{base}};
  const Value up = without_scale(update, layer.scale);
  if (!is_linear(up)) return std::nullopt;
  const Value down = without_scale(up.operand(0), layer.scale);
  if (!is_linear(down)) return std::nullopt;
  while (keeps_rows(base) ||
         (base.op() == Op::Add && base.operand(1).rank() == 1 && base.operand(0).type() == base.type()))
    layer.path.push_back(base = base.operand(0));
  if (!is_linear(base) || rows_of(base.operand(0)).id() != rows_of(down.operand(0)).id()) return std::nullopt;
  layer.down = down.operand(1);
  layer.up = up.operand(1);
  return layer;
}

std::optional<AdaptedLayer> adapted_layer(const Rewriting& at) {
  if (at.node.op != Op::Add) return std::nullopt;
  const std::optional<AdaptedLayer> layer = adapted_layer(at.operands[0], at.operands[1]);
  return layer ? layer : adapted_layer(at.operands[1], at.operands[0]);
}

struct Matrix {
  Tensor stored;
  bool is_transposed;
  /// Whether it is behind `dequantize`.
  bool is_widened;

  auto key() const { return std::tuple(stored.bytes(), stored.shape(), is_transposed); }

  /// As the product sees it, or else its transpose.
  std::vector<float> rows(bool transposed) const {
    if (transposed == is_transposed) return elements_of<float>(stored);
    const int64_t height = stored.shape()[0];
    const int64_t width = stored.shape()[1];
    std::vector<float> values(stored.size());
    for (int64_t i = 0; i < width; ++i)
      read_elements(stored.dtype(), stored.bytes() + i * size_of(stored.dtype()), width, height, &values[i * height]);
    return values;
  }
};

std::optional<Matrix> matrix_of(Value x) {
  const bool is_transposed = x.op() == Op::Permute && x.attributes().integers("order") == Sizes{1, 0};
  if (is_transposed) x = x.operand(0);
  const bool is_widened = x.op() == Op::Dequantize && x.node().operands.size() == 1;
  if (is_widened) x = x.operand(0);
  if (x.op() != Op::Constant || (x.dtype() != DType::Float32 && !is_half(x.dtype()))) return std::nullopt;
  const Tensor& stored = x.attributes().tensor("value");
  return stored.size() > 0 ? std::optional(Matrix{stored, is_transposed, is_widened}) : std::nullopt;
}

Tensor merged(const Matrix& weights, const Matrix& down, const Matrix& up, double scale) {
  stop_if_asked();
  const bool turns = weights.is_transposed;
  const std::vector<float> left = (turns ? up : down).rows(turns);
  const std::vector<float> right = (turns ? down : up).rows(turns);
  const DType dtype = weights.stored.dtype();
  const int64_t width = weights.stored.shape()[1];
  const int64_t rank = std::ssize(right) / width;
  Tensor result = Tensor::empty(dtype, weights.stored.shape());
  std::vector<float> row(width);
  for (int64_t i = 0; i < result.shape()[0]; ++i) {
    const int64_t offset = i * width * size_of(dtype);
    read_elements(dtype, weights.stored.bytes() + offset, 1, width, row.data());
    for (int64_t r = 0; r < rank; ++r) {
      const auto factor = static_cast<float>(scale * left[i * rank + r]);
      for (int64_t j = 0; j < width; ++j) row[j] += factor * right[r * width + j];
    }
    write_elements(row.data(), width, dtype, result.bytes() + offset, 1);
  }
  return result;
}

class Merger {
 public:
  std::optional<Value> merge(const Rewriting& at) {
    const std::optional<AdaptedLayer> layer = adapted_layer(at);
    if (!layer) return std::nullopt;
    const Value product = layer->path.back();
    const auto weights = matrix_of(product.operand(1));
    const auto down = matrix_of(layer->down);
    const auto up = matrix_of(layer->up);
    if (!weights || !down || !up) return std::nullopt;
    const auto [entry, is_new] = done_.try_emplace({weights->key(), down->key(), up->key(), layer->scale});
    if (is_new) entry->second = {merged(*weights, *down, *up, layer->scale), weights->stored, down->stored, up->stored};

    Value x = constant(at.graph, entry->second[0]);
    if (weights->is_widened) x = dequantize(x, format_of(x.dtype()));
    at.graph.origin = product.node().origin;
    x = at.graph.add(Op::MatMul, {product.operand(0), weights->is_transposed ? transpose(x) : x}, product.attributes());
    for (size_t i = layer->path.size() - 1; i-- > 0;) {
      const Value step = layer->path[i];
      x = step.op() == Op::Add ? x + step.operand(1) : at.graph.add(step.op(), {x}, step.attributes());
    }
    return x;
  }

 private:
  using Key = std::tuple<std::byte*, Sizes, bool>;
  /// The merged weights, which methods share, and then their sources, so that those addresses stay their own.
  std::map<std::tuple<Key, Key, Key, double>, std::array<Tensor, 4>> done_;
};

}  // namespace

Graph scale_inside_adapters(const Graph& graph) {
  return remove_dead_nodes(rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    const auto scaled = as_scaled(at.node.op, at.operands);
    if (!scaled || !is_linear(scaled->first) || !is_linear(scaled->first.operand(0))) return std::nullopt;
    const auto [up, scale] = *scaled;
    if (up.dtype() != DType::Float32 || up.operand(0).size(-1).bounds().max >= up.size(-1).bounds().min)
      return std::nullopt;
    at.graph.origin = up.node().origin;
    return at.graph.add(Op::MatMul, {up.operand(0) * scale, up.operand(1)}, up.attributes());
  }));
}

bool has_adapters(const Graph& graph) {
  bool found = false;
  rewrite(graph, [&](const Rewriting& at) {
    found |= adapted_layer(at).has_value();
    return std::nullopt;
  });
  return found;
}

void merge_adapters(Module& module) {
  Merger merger;
  for (Method& method : module.methods)
    method.graph = remove_dead_nodes(rewrite(method.graph, [&](const Rewriting& at) { return merger.merge(at); }));
}

}  // namespace kiln
