#include <algorithm>
#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace kiln::engine {
namespace {

bool follows_a_convolution(Value x, int steps = 4) {
  if (x.op() == Op::Conv || x.op() == Op::ConvTranspose) return true;
  if (steps == 0 || (info(x.op()).kind != OpKind::Pointwise && x.op() != Op::Concat)) return false;
  return std::ranges::any_of(x.node().operands,
                             [&](NodeId operand) { return follows_a_convolution({x.graph(), operand}, steps - 1); });
}

std::optional<Value> normalize_by_channel(const Rewriting& at, const std::vector<int>& uses) {
  if (at.node.op != Op::LayerNorm || at.node.type.dtype != DType::Float32 || at.node.type.rank() != 3 ||
      at.operands[0].op() != Op::Reshape || uniform_value(at.operands[1]) != 1 || uniform_value(at.operands[2]) != 0) {
    return std::nullopt;
  }
  const Shape& rows = at.node.type.shape;
  const Value x = at.operands[0].operand(0);
  // The group kernel gains while a group fits in L2. With a gradient to share its rows, the row kernel runs instead,
  // which gains only in L1.
  const double long_row = uses[at.node.operands[0]] == 1 ? 131072 : 8192;
  if (x.rank() < 3 || x.size(0) != rows[0] || rows[1] == 0 ||
      (!follows_a_convolution(x) && rows[2].bounds().min < long_row))
    return std::nullopt;
  const std::optional<Dim> width = divide_exactly(x.size(1), rows[1]);
  if (!width) return std::nullopt;
  const Sizes pixels = axis_range(2, x.rank());
  const auto group_means = [&](Value sums, const Dim& count) {
    const Shape grouped{rows[0], rows[1], *width};
    return reshape(broadcast(binary(Op::Div, sum(reshape(sums, grouped), {2}), count), grouped), sums.shape());
  };
  // Both sums come from one pass, about the mean of a sixteenth of the pixels, so that a large mean cancels first.
  const Value some = slice(x, 2, 0, ceil_divide(x.size(2), 16));
  const Value origin = group_means(sum(some, pixels), *width * product(some.shape().without_first(2)));
  // The two differences stay apart, so that each is made inside its own pass and neither is stored.
  const Value deviation = origin - x;
  const Value totals = sum(deviation, pixels);
  const Value squares = sum(deviation * deviation, pixels);
  const Value offsets = group_means(totals, rows[2]);
  const Value variances = maximum(group_means(squares, rows[2]) - offsets * offsets, 0);
  const Value factors = rsqrt(variances + at.node.attributes.real("epsilon"));
  const Value shifts = offsets * factors;
  return reshape((x - origin) * factors + shifts, rows);
}

}  // namespace

Graph normalize_groups_by_channel(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  return rewrite(graph, [&](const Rewriting& at) { return normalize_by_channel(at, uses); });
}

}  // namespace kiln::engine
