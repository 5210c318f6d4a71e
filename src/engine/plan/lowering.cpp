#include "engine/plan/lowering.h"

#include <algorithm>
#include <utility>

#include "engine/nodes.h"
#include "engine/plan/fused_blocks.h"
#include "engine/plan/fused_updates.h"
#include "engine/plan/in_place.h"
#include "ir/builder.h"
#include "ir/strided.h"

namespace kiln::engine {

Lowering::Lowering(const Graph& graph, const StateSlots& state, const Support& support, ConstantPool& constants)
    : graph_(graph),
      state_(state),
      support_(support),
      constants_(constants),
      uses_(graph.use_counts()),
      last_user_(graph.size(), -1),
      values_(graph.size()),
      concatenations_(graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (NodeId operand : graph[id].operands) last_user_[operand] = id;
  }
  constexpr int64_t kTypicalSize = 256;
  for (const Symbol& symbol : graph.symbols)
    typical_symbols_.push_back(std::max(symbol.min, std::min(kTypicalSize, symbol.max)));
  for (const auto& [name, id] : graph.state_writes) stored_[id] = &state.at(name);
}

const StateSlot* Lowering::stored_to(NodeId id) const {
  const auto found = stored_.find(id);
  return found == stored_.end() ? nullptr : found->second;
}

View Lowering::add_buffer(Buffer buffer, const Sizes& order) {
  View view{static_cast<int>(plan_.buffers.size()), buffer.type.dtype, 0, buffer.type.shape,
            dense_strides(buffer.type.shape, order)};
  plan_.buffers.push_back(std::move(buffer));
  return view;
}

View Lowering::allocate(const Type& type, const Sizes& order) { return add_buffer({Storage::Arena, type}, order); }

View Lowering::constant(const Tensor& value) {
  return add_buffer({Storage::Constant, {value.dtype(), to_shape(value.shape())}, constants_.add(value)},
                    row_major(value.rank()));
}

std::optional<NodeId> Lowering::only_reader(NodeId id) const {
  constexpr NodeId kReach = 32;
  const NodeId reader = last_user_[id];
  return uses_[id] == 1 && reader > id && reader < id + kReach ? std::optional(reader) : std::nullopt;
}

void Lowering::define(NodeId id, View view) { values_[id].view = std::move(view); }

void Lowering::emit(NodeId id, std::vector<View> reads, std::vector<View> writes, Work work,
                    std::vector<int> overwritable) {
  const Node& node = graph_[id];
  define(id, writes.back());
  emit({to_text(node.op), node.origin, std::move(reads), std::move(writes), std::move(work), std::move(overwritable),
        can_refuse(node)});
}

void Lowering::emit_copy(const View& from, const View& to, NodeId cause) {
  emit({"copy", graph_[cause].origin, {from}, {to}, CopyStep()});
}

void Lowering::hold(NodeId id, const std::shared_ptr<FusionGroup>& step) {
  values_[id].open = step;
  step->members.push_back(id);
  for (NodeId operand : graph_[id].operands) values_[operand].reader = step;
  if (stored_.contains(id)) open_stores_.push_back(id);
  if (info(graph_[id].op).kind == OpKind::Other) open_layers_.push_back(step);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): this copy outlives the ones dropped below
void Lowering::close(std::shared_ptr<FusionGroup> step) {
  for (NodeId member : step->members) {
    values_[member].open = nullptr;
    for (NodeId operand : graph_[member].operands) {
      if (open_reader_of(operand) == step) values_[operand].reader.reset();
    }
  }
  step->close(*this);
}

void Lowering::settle(NodeId id) {
  if (values_[id].open) close(values_[id].open);
}

// Copies a regrouped value into `order`, in one pass where its factors allow.
View Lowering::gather(NodeId id, const Sizes& order) {
  const std::optional<Regrouped> arranged = permuted(values_[id].regrouped.value(), order);
  View source = arranged ? arranged->source : values_[id].regrouped.value().source;
  // A copy can transpose quickly or repeat each element quickly, but not both at once.
  const size_t rank = source.shape.size();
  if (rank > 1 && source.strides[rank - 1] == 0 && source.shape[rank - 1] != 1 && source.strides[rank - 2] != 0 &&
      !is_contiguous_along(source, static_cast<int64_t>(rank) - 2)) {
    View once = source;
    once.shape.back() = 1;
    const View turned = allocate({once.dtype, once.shape}, row_major(rank));
    emit_copy(once, turned, id);
    source = broadcasted(turned, source.shape);
  }
  View result = allocate(graph_[id].type, arranged ? order : row_major(order.size()));
  emit_copy(source,
            {result.buffer, result.dtype, 0, source.shape, dense_strides(source.shape, row_major(source.shape.size()))},
            id);
  define(id, result);
  return result;
}

View Lowering::view(NodeId id) {
  settle(id);
  if (values_[id].view) return *values_[id].view;
  // Any order will do, so the copy need not transpose.
  const Sizes plain = row_major(graph_[id].type.rank());
  for (int64_t axis = std::ssize(plain); axis-- > 0;) {
    const std::optional<Regrouped> arranged = permuted(values_[id].regrouped.value(), with_innermost(plain, axis));
    if (arranged && arranged->source.strides.back() == 1) return gather(id, with_innermost(plain, axis));
  }
  return gather(id, plain);
}

View Lowering::dense(NodeId id, const Sizes& order) {
  settle(id);
  View current = values_[id].view ? *values_[id].view : gather(id, order);
  if (is_dense(current, order)) return current;
  View result = allocate(graph_[id].type, order);
  emit_copy(current, result, id);
  if (!is_constant(current)) define(id, result);
  return result;
}

View Lowering::contiguous_along(NodeId id, int64_t axis) {
  settle(id);
  const std::optional<View> current = values_[id].view;
  if (current && is_contiguous_along(*current, axis)) return *current;
  return dense(id, with_innermost(row_major(graph_[id].type.rank()), axis));
}

Sizes Lowering::order_of(const View& view) const {
  std::vector<double> ranks;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const bool moves = view.shape[axis] != 1 && view.strides[axis] != 0;
    double rank = std::numeric_limits<double>::infinity();
    try {
      if (moves) rank = view.strides[axis].evaluate_real(typical_symbols_);
    } catch (const ShapeError&) {  // NOLINT(bugprone-empty-catch): a stride that overflows is among the largest
    }
    ranks.push_back(rank);
  }
  Sizes order = row_major(ranks.size());
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return ranks[a] > ranks[b]; });
  return order;
}

std::optional<Sizes> Lowering::order_wished_for(NodeId id) const {
  // The node's axes that are longer than one, in the order that each later view has them.
  const auto long_axes = [&](NodeId of) {
    Sizes axes = row_major(graph_[of].type.rank());
    std::erase_if(axes, [&](int64_t axis) { return graph_[of].type.shape[axis] == 1; });
    return axes;
  };
  Sizes order = long_axes(id);
  for (NodeId at = id; uses_[at] == 1 && last_user_[at] > at; at = last_user_[at]) {
    const Node& user = graph_[last_user_[at]];
    const Sizes before = long_axes(at);
    const Sizes after = long_axes(last_user_[at]);
    if (user.op == Op::Permute) {
      const Sizes earlier = order;
      for (size_t i = 0; i < after.size(); ++i) {
        order[i] = earlier[std::ranges::find(before, user.attributes.integers("order")[after[i]]) - before.begin()];
      }
    } else if (user.op != Op::Reshape || after.size() > before.size()) {
      break;
    } else if (after.size() < before.size()) {
      Sizes whole = row_major(graph_[id].type.rank());
      for (int64_t axis : order) whole = with_innermost(whole, axis);
      return whole;
    }
  }
  return std::nullopt;
}

void Lowering::lower_view(NodeId id) {
  const Node& node = graph_[id];
  const NodeId operand = node.operands[0];
  settle(operand);
  std::optional<Regrouped> regrouped = values_[operand].view ? std::nullopt : values_[operand].regrouped;
  if (node.op == Op::Reshape) {
    regrouped = {regrouped ? regrouped->source : view(operand), node.type.shape};
  } else if (regrouped) {
    regrouped = node.op == Op::Permute ? permuted(*regrouped, node.attributes.integers("order")) : std::nullopt;
  }
  if (regrouped) {
    values_[id].view = reshaped(regrouped->source, regrouped->shape);
    values_[id].regrouped = std::move(regrouped);
  } else if (node.op == Op::Permute) {
    define(id, permuted(view(operand), node.attributes.integers("order")));
  } else if (node.op == Op::Broadcast) {
    define(id, broadcasted(view(operand), node.type.shape));
  } else {
    define(id, sliced(view(operand), node.attributes.integer("axis"), node.attributes.dim("start"),
                      node.attributes.dim("size"), node.attributes.integer("step")));
  }
}

// New state is computed as early as it can be, so that what it is computed from dies early; but after the layers that
// still read the old state, so that it can take its place.
void Lowering::close_stores() {
  if (open_stores_.empty()) return;
  for (const auto& layer : std::exchange(open_layers_, {})) {
    if (auto step = layer.lock(); step && values_[step->members.back()].open == step) close(step);
  }
  for (NodeId id : std::exchange(open_stores_, {})) settle(id);
}

void Lowering::lower_to_reference(NodeId id) {
  const Node& node = graph_[id];
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(dense(operand, row_major(graph_[operand].type.rank())));
  emit(id, reads, {allocate(node.type, row_major(node.type.rank()))}, ReferenceStep{{node.op, node.attributes}});
}

void Lowering::lower(NodeId id) {
  const Node& node = graph_[id];
  if (values_[id].view) return;  // an earlier node's step computed it too
  if (node.op == Op::Input) {
    const auto index = static_cast<int>(node.attributes.integer("index"));
    return define(id, add_buffer({Storage::Input, node.type, index}, row_major(node.type.rank())));
  }
  if (node.op == Op::State) return define(id, state_views_.at(state_.at(node.attributes.text("name")).index));
  if (node.op == Op::Constant) return define(id, constant(node.attributes.tensor("value")));
  if (is_part_of_a_layer(graph_, node)) return;
  if (info(node.op).kind == OpKind::View) return lower_view(id);
  if (fuse_into_layer(*this, id) || fuse_into_reduction(*this, id) || lower_pointwise(*this, id)) return;
  close_stores();
  for (const auto lower_kind :
       {lower_linalg, lower_resampling, lower_attention, lower_layer, lower_wide_product, lower_recurrence,
        lower_normalization, lower_pooling, lower_movement, lower_indexing, lower_integers, lower_reductions}) {
    if (lower_kind(*this, id)) return;
  }
  lower_to_reference(id);
}

void Lowering::deliver_outputs() {
  for (NodeId id : graph_.outputs) {
    const Type& type = graph_[id].type;
    View result = dense(id, row_major(type.rank()));
    if (!covers_arena_buffer(plan_, result)) {
      const View source = std::exchange(result, allocate(type, row_major(type.rank())));
      emit_copy(source, result, id);
    }
    plan_.buffers[result.buffer].storage = Storage::Output;
    plan_.buffers[result.buffer].index = static_cast<int>(plan_.outputs.size());
    plan_.outputs.push_back(type);
  }
}

void Lowering::store_results() {
  std::vector<std::pair<NodeId, View>> targets;
  for (const auto& [name, id] : graph_.state_writes) targets.emplace_back(id, state_views_.at(state_.at(name).index));
  for (const auto& [index, id] : graph_.input_writes) {
    const Type& type = graph_[graph_.inputs()[index]].type;
    targets.emplace_back(id, add_buffer({Storage::Input, type, index}, row_major(type.rank())));
  }
  std::vector<Store> stores;
  for (const auto& [id, target] : targets) {
    View source = view(id);
    const Storage storage = plan_.buffers[source.buffer].storage;
    if (storage == Storage::State || storage == Storage::Input) {  // another store might change it first
      const View original = std::exchange(source, allocate(graph_[id].type, order_of(target)));
      emit_copy(original, source, id);
    }
    stores.push_back({id, source, target});
  }
  for (const Store& store : write_state_in_place(plan_, stores)) emit_copy(store.source, store.target, store.node);
}

Plan Lowering::run() {
  for (const auto& [name, slot] : state_)
    state_views_[slot.index] = add_buffer({Storage::State, slot.type, slot.index}, slot.order);
  for (NodeId id = 0; id < graph_.size(); ++id) lower(id);
  close_stores();
  deliver_outputs();
  store_results();
  fuse_updates(plan_);
  fuse_blocks(plan_);
  overwrite_dead_inputs(plan_);
  return std::move(plan_);
}

Plan make_plan(const Graph& graph, const StateSlots& state, const Support& support, ConstantPool& constants) {
  return Lowering(graph, state, support, constants).run();
}

}  // namespace kiln::engine
