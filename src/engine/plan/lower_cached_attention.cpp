// Attention whose keys are a cache that the model keeps between calls.
#include "engine/plan/lowering.h"
#include "engine/rewrites/kv_cache.h"
#include "ir/builder.h"

namespace kiln::engine {

bool lower_cached_attention(Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  const Node& node = graph[id];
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

}  // namespace kiln::engine
