// Two sweeps: backwards to find the one slice of each value that is read, then forwards to compute only that.
#include <algorithm>

#include "ir/builder.h"
#include "ir/control.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace kiln {
namespace {

struct Band {
  int64_t axis;
  Dim start;
  Dim size;

  bool operator==(const Band&) const = default;
  Band along(int64_t other) const { return {other, start, size}; }
};

// Empty for the whole value.
using Demand = std::optional<Band>;
using Demands = std::vector<Demand>;

Demand unless_stretched(const Shape& operand, const Shape& result, const Band& band) {
  const int64_t axis = band.axis - std::ssize(result) + std::ssize(operand);
  return axis >= 0 && (operand[axis] != 1 || result[band.axis] == 1) ? Demand(band.along(axis)) : std::nullopt;
}

// The same elements as a band of another shape, if they are one.
Demand before_reshape(const Shape& from, const Shape& to, const Band& band) {
  const Dim outer = product(std::span(to).first(band.axis));
  const Dim inner = product(std::span(to).subspan(band.axis + 1));
  for (int64_t axis = 0; axis < std::ssize(from); ++axis) {
    const Dim unit = product(std::span(from).subspan(axis + 1));
    if (unit == 0 || from[axis] == 1 || product(std::span(from).first(axis)) != outer) continue;
    if (unit == inner) return band.along(axis);
    const std::optional<Dim> start = divide_exactly(band.start * inner, unit);
    const std::optional<Dim> size = divide_exactly(band.size * inner, unit);
    if (start && size) return Band{axis, *start, *size};
  }
  return std::nullopt;
}

// What a band of the node's result needs of each operand, or nothing if the node can only be computed whole.
std::optional<Demands> demands_for(const Graph& graph, const Node& node, const Band& band) {
  Demands demands;
  for (NodeId operand : node.operands)
    demands.push_back(unless_stretched(graph[operand].type.shape, node.type.shape, band));
  const int last = node.type.rank() - 1;
  const auto provided = [&](bool holds) {
    // Two sizes that are written differently must stay whole, for each call to check that they agree.
    for (size_t i = 0; holds && i < demands.size(); ++i)
      holds = !demands[i] || graph[node.operands[i]].type.shape[demands[i]->axis] == node.type.shape[band.axis];
    return holds ? std::optional(demands) : std::nullopt;
  };
  switch (node.op) {
    case Op::Permute: return Demands{band.along(node.attributes.integers("order")[band.axis])};
    case Op::Reshape:
      demands[0] = before_reshape(graph[node.operands[0]].type.shape, node.type.shape, band);
      return demands[0] ? std::optional(demands) : std::nullopt;
    case Op::LayerNorm: return provided(band.axis != last);
    case Op::MatMul:
      if (band.axis >= last - 1) demands[last - band.axis].reset();
      return provided(true);
    case Op::Attention:
      demands[1] = demands[2] = std::nullopt;
      return provided(band.axis == last - 1 && !node.attributes.flag("causal"));
    default:  // a division of integers may refuse the call
      return provided(info(node.op).kind == OpKind::Pointwise &&
                      (is_floating(node.type.dtype) || node.type.dtype == DType::Bool));
  }
}

Demand band_of(const Node& node) {
  if (node.op != Op::Slice || node.attributes.integer("step") != 1) return std::nullopt;
  return Band{node.attributes.integer("axis"), node.attributes.dim("start"), node.attributes.dim("size")};
}

struct Narrowed {
  Band band;
  Demands operands;
};

std::vector<std::optional<Narrowed>> find_narrowed(const Graph& graph) {
  Demands demands(graph.size());
  std::vector<bool> is_read(graph.size());
  const auto demand = [&](NodeId id, const Demand& part) {
    demands[id] = !is_read[id] || demands[id] == part ? part : std::nullopt;
    is_read[id] = true;
  };
  for (NodeId id : graph.roots()) demand(id, std::nullopt);
  std::vector<std::optional<Narrowed>> narrowed(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (must_run(node)) demand(id, std::nullopt);
    if (!is_read[id]) continue;
    // A size that comes from the data is not known before the node that measures it.
    const bool is_known = demands[id] && std::ranges::none_of(graph.symbols, &Symbol::from_data);
    if (auto needed = is_known ? demands_for(graph, node, *demands[id]) : std::nullopt) {
      narrowed[id] = {*demands[id], *std::move(needed)};
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      demand(node.operands[i], narrowed[id] ? narrowed[id]->operands[i] : band_of(node));
    }
  }
  return narrowed;
}

}  // namespace

Graph narrow_to_slices(const Graph& graph) {
  const std::vector<std::optional<Narrowed>> narrowed = find_narrowed(graph);
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op == Op::Slice && narrowed[at.node.operands[0]]) return at.operands[0];
    if (!narrowed[at.id]) return std::nullopt;
    const auto& [band, demands] = *narrowed[at.id];
    std::vector<Value> operands(at.operands.begin(), at.operands.end());
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!demands[i] || narrowed[at.node.operands[i]]) continue;
      operands[i] = slice(operands[i], demands[i]->axis, demands[i]->start, demands[i]->size);
    }
    Shape shape = at.node.type.shape;
    shape[band.axis] = band.size;
    return at.node.op == Op::Reshape ? reshape(operands[0], shape)
                                     : at.graph.add(at.node.op, operands, at.node.attributes);
  });
}

}  // namespace kiln
