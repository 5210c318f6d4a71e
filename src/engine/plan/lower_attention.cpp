// Attention, over a KV cache or not, and its gradient.
#include "engine/nodes.h"
#include "engine/plan/lowering.h"
#include "engine/rewrites/kv_cache.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// Its keys are a cache that the model keeps between calls.
bool lower_cached_attention(Lowering& lowering, NodeId id, const Node& node) {
  const Graph& graph = lowering.graph();
  if (node.op != Op::Attention || node.operands.size() != 4) return false;
  const CachedAttentionStep work{{node.op, node.attributes}};
  if (!lowering.support().has_kernel(work, node.type.dtype)) return false;
  const Node& keys = graph[node.operands[1]];
  if (node.attributes.flag("causal") || node.attributes.flag("unsafe") ||
      !is_update(graph[beneath_views(graph, keys.op == Op::Dequantize ? keys.operands[0] : node.operands[1])].op) ||
      !updates_a_cache(graph))
    return false;
  const int last = node.type.rank() - 1;
  Shape scores = node.type.shape;
  scores.back() = graph[node.operands[1]].type.shape[last - 1];
  const View mask = broadcasted(lowering.view(node.operands[3]), scores);
  if (!is_contiguous_along(mask, last)) return false;
  const View query = lowering.view(node.operands[0]);
  lowering.emit(id, {query, stored_view(lowering, node.operands[1]), stored_view(lowering, node.operands[2]), mask},
                {lowering.allocate(node.type, with_innermost(lowering.order_of(query), last))}, work);
  return true;
}

View mask_of(Lowering& lowering, const Node& node, NodeId mask) {
  Shape scores = lowering.graph()[node.operands[0]].type.shape;
  scores.back() = *(lowering.graph()[node.operands[1]].type.shape.end() - 2);
  View view = broadcasted(lowering.view(mask), scores);
  if (view.strides.back() == 0) return view;
  return broadcasted(lowering.contiguous_along(mask, lowering.graph()[mask].type.rank() - 1), scores);
}

void lower_whole_attention(Lowering& lowering, NodeId id, const Node& node) {
  const bool masked = node.operands.size() == 4;
  std::vector reads{lowering.view(node.operands[0]), stored_view(lowering, node.operands[1]),
                    stored_view(lowering, node.operands[2])};
  if (masked) reads.push_back(mask_of(lowering, node, node.operands[3]));
  // In the query's order the heads usually lie side by side, so that joining them again is free.
  const Graph& graph = lowering.graph();
  const int rank = node.type.rank();
  Type type = node.type;
  type.shape.back() = reads[2].shape.back();
  std::vector writes{lowering.allocate(type, with_innermost(lowering.order_of(reads[0]), rank - 1))};
  // The same step gives the logarithms, if this node or the next asks for them.
  const NodeId sums = node.op == Op::Attention ? id + 1 : id;
  const bool gives_sums = sums < graph.size() && graph[sums].op == Op::AttentionLogSum &&
                          graph[sums].operands == node.operands &&
                          to_text(graph[sums].attributes) == to_text(node.attributes);
  if (gives_sums) writes.push_back(lowering.allocate(graph[sums].type, row_major(rank)));
  lowering.emit(gives_sums ? sums : id, reads, writes,
                OperatorStep{gives_sums ? Op::AttentionLogSum : node.op, node.attributes});
  if (node.op == Op::Attention) lowering.define(id, writes[0]);
}

// One step gives all three gradients, and so also settles the nodes for the other two, which follow this one.
void lower_attention_gradient(Lowering& lowering, NodeId id, const Node& node) {
  const Graph& graph = lowering.graph();
  const bool masked = node.operands.size() == 5;
  std::vector<View> reads;
  std::vector<View> writes;
  for (size_t of = 0; of < 3; ++of) {
    reads.push_back(lowering.view(node.operands[of]));
    writes.push_back(lowering.allocate(graph[node.operands[of]].type,
                                       with_innermost(lowering.order_of(reads[of]), node.type.rank() - 1)));
  }
  if (masked) reads.push_back(mask_of(lowering, node, node.operands[3]));
  reads.push_back(lowering.view(node.operands.back()));
  lowering.emit(id, reads, writes, OperatorStep{node.op, node.attributes});
  const auto is_sibling = [&](const Node& other) {
    return other.op == node.op && other.operands == node.operands &&
           to_text(other.attributes.without("of")) == to_text(node.attributes.without("of"));
  };
  for (NodeId next = id; next < graph.size() && is_sibling(graph[next]); ++next)
    lowering.define(next, writes[graph[next].attributes.integer("of")]);
}

}  // namespace

bool lower_attention(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (!lowering.support().has_kernel(OperatorStep{node.op, node.attributes}, node.type.dtype)) return false;
  switch (node.op) {
    case Op::Attention:
    case Op::AttentionLogSum:
      if (!lower_cached_attention(lowering, id, node)) lower_whole_attention(lowering, id, node);
      return true;
    case Op::AttentionGrad: lower_attention_gradient(lowering, id, node); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
