#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "ir/sampling.h"

namespace kiln::engine {
namespace {

// The index of each row, if the node moves whole rows of a matrix.
std::optional<Value> rows_moved(Value node, Op by_slices, Op by_elements) {
  if ((node.op() != by_slices && node.op() != by_elements) || node.rank() != 2 ||
      node.attributes().integer("axis") != 0)
    return std::nullopt;
  const Value indices = node.operand(1);
  if (node.op() == by_slices) return indices;
  const bool is_stretched = indices.op() == Op::Broadcast && indices.operand(0).shape() == Shape{indices.size(0), 1};
  return is_stretched && indices.size(1) == node.operand(0).size(1) ? std::optional(flatten(indices.operand(0)))
                                                                    : std::nullopt;
}

// Rows of a table, perhaps times a number each.
std::optional<SparseProduct> weighted_rows(Value terms) {
  if (const std::optional<Value> sources = rows_moved(terms, Op::Take, Op::Gather))
    return SparseProduct{terms.operand(0), *sources};
  for (size_t side = 0; terms.op() == Op::Mul && side < 2; ++side) {
    const Value rows = terms.operand(side);
    const Value weights = terms.operand(1 - side);
    const std::optional<Value> sources = rows_moved(rows, Op::Take, Op::Gather);
    if (sources && rows.shape() == terms.shape() && weights.shape() == Shape{terms.size(0), 1})
      return SparseProduct{rows.operand(0), *sources, std::nullopt, flatten(weights)};
  }
  return std::nullopt;
}

}  // namespace

Graph find_sparse_products(const Graph& graph) {
  return rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    const Node& node = at.node;
    if (!has_trait(node.op, Trait::Indexed) || at.operands.size() < 3 || node.type.dtype != DType::Float32)
      return std::nullopt;
    const bool largest = node.op == Op::ScatterReduce && node.attributes.text("reduction") == "max";
    const bool adds = node.op != Op::ScatterReduce && node.attributes.flag("accumulate");
    if (!largest && !(adds && uniform_value(at.operands[0]) == 0)) return std::nullopt;
    const Value whole = at.copy();
    const std::optional<Value> targets = rows_moved(whole, Op::Put, largest ? Op::ScatterReduce : Op::Scatter);
    std::optional<SparseProduct> product = targets ? weighted_rows(at.operands[2]) : std::nullopt;
    if (!product || product->x.size(1) != whole.size(1)) return whole;
    product->targets = targets;
    const Value rows = product->add_node(whole.size(0), largest);
    return largest ? maximum(at.operands[0], rows) : rows;
  });
}

}  // namespace kiln::engine
