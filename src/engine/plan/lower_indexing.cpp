// Reading at indices, and changing part of an array. A change costs only that part once the plan lets the result take
// the array's place.
#include <algorithm>

#include "engine/nodes.h"
#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// Take and put have one index for each slice, which is seen as one for each element.
View indices_for(Lowering& lowering, const Node& node, const Shape& shape) {
  View indices = lowering.view(node.operands[1]);
  if (node.op != Op::Take && node.op != Op::Put) return indices;
  const Dim stride = indices.strides[0];
  indices.shape = shape;
  indices.strides.assign(shape.size(), 0);
  indices.strides[node.attributes.integer("axis")] = stride;
  return indices;
}

void lower_read(Lowering& lowering, NodeId id, const Node& node) {
  const View table = lowering.view(node.operands[0]);
  lowering.emit(id, {table, indices_for(lowering, node, node.type.shape)},
                {lowering.allocate(node.type, lowering.order_of(table))}, OperatorStep{node.op, node.attributes});
}

// Indices that pass are left as they are, unless they wrap. The step writes nothing, but must have a result.
bool lower_check(Lowering& lowering, NodeId id, const Node& node) {
  const OperatorStep work{node.op, node.attributes};
  if (node.attributes.flag("wraps") || node.attributes.has("fills") ||
      !lowering.support().has_kernel(work, DType::Int64))
    return false;
  const View indices = lowering.view(node.operands[0]);
  lowering.emit(id, {indices}, {lowering.allocate({DType::Int64, {}}, {})}, work);
  lowering.define(id, indices);
  return true;
}

// A write through views arrives as a change to the innermost one, carried back through each in turn.
struct Level {
  NodeId view;
  NodeId carried_back;
};

bool carries_back(const Graph& graph, const Node& view, const Node& back, NodeId changed) {
  if (info(view.op).kind != OpKind::View || back.type != graph[view.operands[0]].type) return false;
  if (view.op == Op::Reshape) return back.op == Op::Reshape;
  if (view.op == Op::Permute) {
    return back.op == Op::Permute &&
           back.attributes.integers("order") == inverse_order(view.attributes.integers("order"));
  }
  const auto same = [&](const char* name) { return view.attributes.integer(name) == back.attributes.integer(name); };
  return view.op == Op::Slice && back.op == Op::UpdateSlice && back.operands[0] == view.operands[0] &&
         back.operands[1] == changed && same("axis") && same("step") &&
         view.attributes.dim("start") == back.attributes.dim("start");
}

// From the innermost view out to the last slice.
std::vector<Level> levels_around(const Lowering& lowering, NodeId changed) {
  const Graph& graph = lowering.graph();
  std::vector<Level> levels;
  for (NodeId view = graph[changed].operands[0];; view = graph[view].operands[0]) {
    const std::optional<NodeId> back = lowering.only_reader(changed);
    if (!back || !carries_back(graph, graph[view], graph[*back], changed)) break;
    levels.push_back({view, *back});
    changed = *back;
  }
  while (!levels.empty() && graph[levels.back().view].op != Op::Slice) levels.pop_back();
  return levels;
}

std::optional<View> through(const View& whole, const Node& view) {
  const Attributes& attributes = view.attributes;
  if (view.op == Op::Reshape) return reshaped(whole, view.type.shape);
  if (view.op == Op::Permute) return permuted(whole, attributes.integers("order"));
  return sliced(whole, attributes.integer("axis"), attributes.dim("start"), attributes.dim("size"),
                attributes.integer("step"));
}

// The result, and then each level's window on it from the outside in; nothing if strides cannot express one.
std::vector<View> windows_on(const View& result, const Graph& graph, const std::vector<Level>& levels) {
  std::vector windows{result};
  for (size_t i = levels.size(); i-- > 0;) {
    const std::optional<View> window = through(windows.back(), graph[levels[i].view]);
    if (!window) return {};
    windows.push_back(*window);
  }
  return windows;
}

// Says whether it could do the levels too.
bool lower_update(Lowering& lowering, NodeId id, const std::vector<Level>& levels) {
  const Graph& graph = lowering.graph();
  const Node& node = graph[id];
  const NodeId outermost = levels.empty() ? id : levels.back().carried_back;
  const View original = lowering.view(graph[outermost].operands[0]);
  const View elements = lowering.view(node.operands.back());
  const bool follows_elements = levels.empty() && is_uniform(original);
  const View result =
      lowering.allocate(graph[outermost].type, lowering.order_of(follows_elements ? elements : original));
  const std::vector<View> windows = windows_on(result, graph, levels);
  if (windows.empty()) return false;
  View window = windows.back();
  std::vector reads{original, elements};
  if (node.op == Op::UpdateSlice) {
    const int64_t axis = node.attributes.integer("axis");
    window = sliced(window, axis, node.attributes.dim("start"), elements.shape[axis], node.attributes.integer("step"));
  } else {
    reads.insert(reads.begin() + 1, indices_for(lowering, node, elements.shape));
  }
  lowering.emit(id, reads, {result}, UpdateStep{{node.op, node.attributes}, window}, {0});
  lowering.define(id, windows.back());
  for (size_t i = 0; i < levels.size(); ++i) lowering.define(levels[i].carried_back, windows[levels.size() - 1 - i]);
  return true;
}

}  // namespace

bool lower_indexing(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (node.op == Op::CheckIndex) return lower_check(lowering, id, node);
  if (node.op == Op::Take || node.op == Op::Gather) {
    if (!lowering.support().has_kernel(OperatorStep{node.op, node.attributes}, node.type.dtype)) return false;
    lower_read(lowering, id, node);
    return true;
  }
  if (!is_update(node.op) && node.op != Op::ScatterReduce) return false;
  if (!lowering.support().has_kernel(UpdateStep{{node.op, node.attributes}}, node.type.dtype)) return false;
  return lower_update(lowering, id, levels_around(lowering, id)) || lower_update(lowering, id, {});
}

}  // namespace kiln::engine
