#include "engine/plan/concatenations.h"

#include <algorithm>

#include "engine/plan/lowering.h"

namespace kiln::engine {
namespace {

// Concatenations inside one another share a buffer this far.
constexpr int kMaxDepth = 64;

}  // namespace

Concatenations::Concatenations(const Graph& graph) : graph_(graph), last_use_(graph.size()) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op != Op::Concat) continue;
    Shape& starts = starts_[id] = {0};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      last_use_[node.operands[i]] = {id, i};
      starts.push_back(starts.back() + graph[node.operands[i]].type.shape[node.attributes.integer("axis")]);
    }
  }
}

View Concatenations::run_of(Lowering& lowering, NodeId concat, size_t first, size_t count, const Sizes& order,
                            int depth) {
  const Shape& starts = starts_.at(concat);
  return sliced(whole_of(lowering, concat, order, depth + 1), graph_[concat].attributes.integer("axis"), starts[first],
                starts[first + count] - starts[first]);
}

// It may be a run of a later concatenation's parts, as in a DenseNet, or itself one of them.
View Concatenations::whole_of(Lowering& lowering, NodeId concat, const Sizes& order, int depth) {
  if (const auto found = wholes_.find(concat); found != wholes_.end()) return found->second;
  const Node& node = graph_[concat];
  const std::optional<Sizes> wished = lowering.order_wished_for(concat);
  const bool may_share = depth < kMaxDepth && !wished && lowering.stored_to(concat) == nullptr;
  const auto [later, position] = last_use_[node.operands[0]];
  const std::vector<NodeId>& later_parts = graph_[later].operands;
  const bool is_run = later != concat && graph_[later].attributes.integer("axis") == node.attributes.integer("axis") &&
                      position + node.operands.size() <= later_parts.size() &&
                      std::ranges::equal(node.operands, std::span(later_parts).subspan(position, node.operands.size()));
  View whole;
  if (may_share && is_run) {
    whole = run_of(lowering, later, position, node.operands.size(), order, depth);
  } else if (may_share && last_use_[concat].concat >= 0) {
    whole = placed_[concat] = run_of(lowering, last_use_[concat].concat, last_use_[concat].position, 1, order, depth);
  } else {
    whole = lowering.allocate(node.type, wished.value_or(order));
  }
  whole.shape = node.type.shape;
  return wholes_[concat] = whole;
}

std::optional<View> Concatenations::claim_place(Lowering& lowering, NodeId id, const Sizes& order) {
  const auto [concat, position] = last_use_[id];
  if (concat < 0 || lowering.stored_to(id) != nullptr) return std::nullopt;
  View place = run_of(lowering, concat, position, 1, order, 0);
  place.shape = graph_[id].type.shape;
  if (!is_contiguous_along(place, order.back())) return std::nullopt;
  return placed_[id] = place;
}

void Concatenations::lower(Lowering& lowering, NodeId id) {
  const Node& node = graph_[id];
  const int64_t axis = node.attributes.integer("axis");
  std::vector<View> parts;
  parts.reserve(node.operands.size());
  for (NodeId operand : node.operands) parts.push_back(lowering.view(operand));
  const View& longest =
      *std::ranges::max_element(parts, {}, [&](const View& part) { return part.shape[axis].bounds().max; });
  const View whole = whole_of(lowering, id, lowering.order_of(longest), 0);
  for (size_t i = 0; i < parts.size(); ++i) {
    const View place = sliced(whole, axis, starts_.at(id)[i], parts[i].shape[axis]);
    const auto found = placed_.find(node.operands[i]);
    if (found != placed_.end() && found->second.buffer == place.buffer && found->second.offset == place.offset)
      continue;
    lowering.emit_copy(parts[i], place, id);
    placed_.try_emplace(node.operands[i], place);
  }
  lowering.define(id, whole);
}

}  // namespace kiln::engine
