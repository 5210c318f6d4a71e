// Where to divide a forward pass for recomputation.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "autodiff/recompute.h"
#include "ir/recomputation.h"
#include "ir/rewrite.h"

namespace kiln {
namespace {

// In bytes, for a cut before each node.
struct Profile {
  /// Of all the activations so far.
  std::vector<double> made;
  /// Of those that are still to be read. Infinite where a cut would part what one kernel does.
  std::vector<double> crossing;
};

Profile profile_of(const Graph& graph, SymbolValues symbols) {
  const std::vector<int> uses = graph.use_counts();
  std::vector<double> bytes(graph.size());
  std::vector<bool> is_activation(graph.size());
  std::vector<NodeId> owner(graph.size());
  std::vector<NodeId> last_reader(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool is_view = info(node.op).kind == OpKind::View || node.op == Op::Detach;
    owner[id] = is_view ? owner[node.operands[0]] : id;
    last_reader[id] = id;
    is_activation[id] = node.op == Op::Input;
    for (NodeId operand : node.operands) {
      last_reader[owner[operand]] = id;
      if (is_activation[operand]) is_activation[id] = true;
    }
    if (is_activation[id] && !is_view && node.op != Op::Input)
      bytes[id] = product(node.type.shape).evaluate_real(symbols) * static_cast<double>(size_of(node.type.dtype));
  }
  Profile profile{std::vector<double>(graph.size() + 1), std::vector<double>(graph.size() + 1)};
  std::vector<double> freed(graph.size());
  double live = 0;
  NodeId fused_until = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    freed[last_reader[id]] += bytes[id];
    live += bytes[id] - freed[id];
    if (bytes[id] > 0 && uses[id] == 1 && info(graph[last_reader[id]].op).kind == OpKind::Pointwise)
      fused_until = last_reader[id];
    else if (bytes[id] > 0)
      fused_until = 0;
    profile.made[id + 1] = profile.made[id] + bytes[id];
    profile.crossing[id + 1] = id < fused_until ? HUGE_VAL : live;
  }
  return profile;
}

struct Division {
  std::vector<NodeId> cuts{0};
  double crossing = 0;
  double largest = 0;
};

// Each cut is at the narrowest place that makes its segment from half of `size` to all of it, or else the next one.
Division divided(const Profile& profile, double size) {
  Division division;
  const auto end = static_cast<NodeId>(profile.made.size()) - 1;
  for (NodeId start = 0; start < end;) {
    NodeId best = end;
    for (NodeId id = start + 1; id < end && profile.made[end] - profile.made[start] > size; ++id) {
      const double made = profile.made[id] - profile.made[start];
      if (made > size && best != end) break;
      if (made >= size / 2 && std::isfinite(profile.crossing[id]) &&
          (best == end || profile.crossing[id] <= profile.crossing[best]))
        best = id;
    }
    division.largest = std::max(division.largest, profile.made[best] - profile.made[start]);
    if (best != end) division.cuts.push_back(best), division.crossing += profile.crossing[best];
    start = best;
  }
  return division;
}

}  // namespace

std::vector<NodeId> choose_cuts(const Graph& forward, SymbolValues symbols) {
  constexpr int kSizesTried = 16;
  const Profile profile = profile_of(forward, symbols);
  double size = profile.made.back();
  Division best = divided(profile, size);
  for (int i = 0; i < kSizesTried; ++i) {
    size /= std::numbers::sqrt2;
    Division tried = divided(profile, size);
    if (tried.crossing + tried.largest < best.crossing + best.largest) best = std::move(tried);
  }
  return best.cuts;
}

Graph with_segments(const Graph& forward, std::span<const NodeId> cuts, size_t whole) {
  size_t passed = 0;
  Recomputation own = Recomputation::Nothing;
  return rewrite(forward, [&](const Rewriting& at) -> std::optional<Value> {
    const std::optional<Recomputation> marked = segment_started_by(at.node);
    const size_t before = std::exchange(passed, std::ranges::upper_bound(cuts, at.id) - cuts.begin());
    own = marked.value_or(own);
    if (own >= Recomputation::All || (!marked && passed == before)) return std::nullopt;
    start_segment(at.graph, passed <= whole ? Recomputation::All : Recomputation::Cheap);
    return marked ? std::optional(at.operands[0]) : std::nullopt;
  });
}

}  // namespace kiln
