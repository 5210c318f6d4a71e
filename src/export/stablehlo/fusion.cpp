#include "export/stablehlo/fusion.h"

#include <algorithm>
#include <set>

#include "export/common/lowering.h"
#include "passes/views.h"

namespace kiln::stablehlo {
namespace {

struct Producer {
  Value result;
  bool is_permuted;
};

// The values that reach `x` through pointwise steps and views alone, and are neither themselves.
std::vector<Producer> producers_of(Value x) {
  std::vector<Producer> found;
  std::set<std::pair<NodeId, bool>> seen;
  std::vector<std::pair<NodeId, bool>> waiting{{x.id(), false}};
  while (!waiting.empty()) {
    const auto [id, permuted] = waiting.back();
    waiting.pop_back();
    const Value value(x.graph(), id);
    if (!seen.emplace(id, permuted).second || is_softmax(value)) continue;
    const OpKind kind = info(value.op()).kind;
    if (kind != OpKind::Pointwise && kind != OpKind::View) {
      found.push_back({value, permuted});
      continue;
    }
    for (const NodeId operand : value.node().operands)
      waiting.emplace_back(operand, permuted || value.op() == Op::Permute);
  }
  return found;
}

// Whether a reduction before the node `end` reads the memory of `x`, through pointwise steps and views alone.
bool feeds_reduction(Value x, NodeId end) {
  std::set<NodeId> derived{beneath_views(x).id()};
  for (NodeId id = *derived.begin() + 1; id < end; ++id) {
    const Node& node = x.graph()[id];
    if (std::ranges::none_of(node.operands, [&](NodeId operand) { return derived.contains(operand); })) continue;
    if (has_trait(node.op, Trait::Reduction)) return true;
    if (info(node.op).kind == OpKind::Pointwise || info(node.op).kind == OpKind::View) derived.insert(id);
  }
  return false;
}

bool overflows_if_fused(Value product, bool takes_computed_operands) {
  Graph& graph = product.graph();
  std::set<NodeId> epilogue{product.id()};
  std::set<NodeId> dependents{product.id()};
  std::set<NodeId> kept;
  const auto keep = [&](const std::vector<NodeId>& ids) {
    for (const NodeId id : ids) {
      if (epilogue.contains(id)) kept.insert(beneath_views({graph, id}).id());
    }
  };
  for (NodeId id = product.id() + 1; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (std::ranges::any_of(node.operands, [&](NodeId operand) { return dependents.contains(operand); }))
      dependents.insert(id);
    if (std::ranges::none_of(node.operands, [&](NodeId operand) { return epilogue.contains(operand); })) continue;
    const bool fuses = info(node.op).kind == OpKind::Pointwise || node.op == Op::Reshape || node.op == Op::Permute;
    const auto is_at_hand = [&](NodeId operand) { return epilogue.contains(operand) || is_stored({graph, operand}); };
    const auto is_normed = [&](NodeId operand) {
      return !is_at_hand(operand) && feeds_reduction({graph, operand}, id);
    };
    if (fuses && std::ranges::any_of(node.operands, is_normed)) return true;
    const auto is_taken = [&](NodeId operand) {
      return is_at_hand(operand) || (takes_computed_operands && !dependents.contains(operand));
    };
    if (fuses && std::ranges::all_of(node.operands, is_taken)) {
      epilogue.insert(id);
    } else {
      keep(node.operands);
    }
  }
  keep(graph.roots());
  return kept.size() > 1;
}

}  // namespace

bool is_stored(Value x) { return info(beneath_views(x).op()).kind == OpKind::Source; }

bool is_reduction(Value x) { return has_trait(x.op(), Trait::Reduction); }

bool is_softmax(Value x) { return x.op() == Op::Div && x.operand(0).op() == Op::Exp && x.operand(1).op() == Op::Sum; }

bool is_shared_by_softmax(Value x) {
  constexpr int kSoftmaxReads = 2;  // for the maximum, and to subtract it
  if (x.rank() <= 2) return false;
  int reads = 0;
  bool has_maximum = false;
  for (NodeId id = x.id() + 1; id < x.graph().size(); ++id) {
    const Node& node = x.graph()[id];
    if (std::ranges::count(node.operands, x.id()) == 0) continue;
    ++reads;
    has_maximum = has_maximum || node.op == Op::Max;
  }
  return has_maximum && reads > kSoftmaxReads;
}

bool is_view_of_slice(Value x) {
  while (x.op() == Op::Reshape || x.op() == Op::Permute) x = x.operand(0);
  return x.op() == Op::Slice && !exporting::is_constant_view(x);
}

bool follows_reduction(Value x) { return std::ranges::any_of(producers_of(x), is_reduction, &Producer::result); }

bool is_spread(Value x) {
  while (x.op() == Op::Reshape || x.op() == Op::Permute || x.op() == Op::Cast) x = x.operand(0);
  return x.op() == Op::Broadcast && !exporting::is_constant_view(x);
}

bool follows_stored_mask(Value x) {
  return std::ranges::any_of(producers_of(x), [](const Producer& each) { return each.result.dtype() == DType::Bool; });
}

bool follows_other_reduction(Value reduction) {
  return std::ranges::any_of(producers_of(reduction.operand(0)), [&](const Producer& earlier) {
    if (!is_reduction(earlier.result)) return false;
    return earlier.is_permuted || earlier.result.shape() != reduction.shape() ||
           earlier.result.operand(0).shape() != reduction.operand(0).shape();
  });
}

bool has_oversized_epilogue(Value product) {
  // Whether IREE takes in operands that were computed elsewhere depends on the order of its dispatches.
  return overflows_if_fused(product, false) || overflows_if_fused(product, true);
}

bool is_batched(Value product) { return product.rank() > 2; }

bool is_shared(Value x) {
  const std::vector<int> uses = x.graph().use_counts();
  bool shared = false;
  for (; info(x.op()).kind == OpKind::View; x = x.operand(0)) shared = shared || uses[x.id()] > 1;
  return x.op() != Op::Constant && (shared || uses[x.id()] > 1);
}

}  // namespace kiln::stablehlo
