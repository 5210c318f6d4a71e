#include "engine/rewrites/rewrites.h"
#include "ir/control.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace kiln::engine {

Graph prepare(const Graph& graph, const std::function<bool(const Node&)>& keeps_whole) {
  const auto hoist = [](const Graph& from) { return hoist_over_views(from, true); };
  Graph result = expand_composites(widen_halves(graph), [&](const Node& node) {
    return is_control(node.op) || node.op == Op::Quantize || node.op == Op::Dequantize ||
           has_trait(node.op, Trait::Direct) || keeps_whole(node);
  });
  for (const auto pass :
       {simplify, find_attention, find_rms_norms, fuse_rotary_embeddings, normalize_groups_by_channel,
        move_gates_into_weights, split_depth_multipliers, legalize_wide_products, simplify, +hoist, simplify,
        fold_constants, widen_narrow_integers, share_grouped_heads, match_quantized_layers, find_sparse_products}) {
    result = remove_dead_nodes(pass(result));
  }
  return result;
}

}  // namespace kiln::engine
