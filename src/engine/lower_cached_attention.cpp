// Attention whose keys are a cache that the model keeps between calls.
#include "engine/caches.h"
#include "engine/lowering.h"
#include "engine/movement.h"
#include "ir/builder.h"
#include "kernels/cached_attention.h"

namespace kiln::engine {
namespace {

kernels::MatrixStack matrices_of(const Array& array) {
  const auto rows = array.strides.end() - 2;
  return {{array.strides.begin(), rows}, rows[0], rows[1]};
}

Launch bind_cached_attention(float scale, const Site& site) {
  kernels::AttentionShape shape{.batch = site[4].shape, .scale = scale, .causal = false};
  shape.batch.resize(shape.batch.size() - 2);
  shape.queries = site[3].shape[shape.batch.size()];
  shape.keys = site[3].shape.back();
  shape.depth = site[0].shape.back();
  shape.value_depth = site[2].shape.back();
  size_t place = 0;
  for (auto* stack : {&shape.query, &shape.key, &shape.value, &shape.mask, &shape.result})
    *stack = matrices_of(site[place++]);
  auto attention = std::make_shared<const kernels::CachedAttention>(shape, site.machine());
  const auto run = [attention](const Frame& frame) {
    attention->run({frame.at(0), frame.at(1), frame.at(2), frame.at(3), frame.at(4), frame.scratch});
  };
  return {"cached_attention", run, attention->scratch_bytes()};
}

}  // namespace

bool lower_cached_attention(Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  const Node& node = graph[id];
  if (node.op != Op::Attention || node.type.dtype != DType::Float32 || node.operands.size() != 4) return false;
  if (node.attributes.flag("causal") || node.attributes.flag("unsafe") ||
      !is_update(graph[beneath_views(graph, node.operands[1])].op) || !updates_a_cache(graph))
    return false;
  const int last = node.type.rank() - 1;
  Shape scores = node.type.shape;
  scores.back() = graph[node.operands[1]].type.shape[last - 1];
  const View mask = broadcasted(lowering.view(node.operands[3]), scores);
  if (!is_contiguous_along(mask, last)) return false;
  const View query = lowering.view(node.operands[0]);
  lowering.emit(id, {query, lowering.view(node.operands[1]), lowering.view(node.operands[2]), mask},
                {lowering.allocate(node.type, with_innermost(lowering.order_of(query), last))},
                [scale = static_cast<float>(node.attributes.real("scale"))](const Site& site) {
                  return bind_cached_attention(scale, site);
                });
  return true;
}

}  // namespace kiln::engine
