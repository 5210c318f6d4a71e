#pragma once

#include <memory>
#include <optional>

#include "engine/plan/concatenations.h"
#include "engine/plan/planner.h"
#include "engine/plan/views.h"

namespace kiln::engine {

class Lowering;

/// Work that is not a step yet, because later nodes may still fuse into it. It depends only on finished values.
class FusionGroup {
 public:
  FusionGroup() = default;
  virtual ~FusionGroup() = default;
  FusionGroup(const FusionGroup&) = delete;
  FusionGroup& operator=(const FusionGroup&) = delete;

  /// Emits the step and defines the nodes that others need.
  virtual void close(Lowering& lowering) = 0;

  /// The nodes whose results it holds.
  std::vector<NodeId> members;
};

/// Walks a graph in order. Each kernel asks for its operands in the layouts that it can use, and a copy is made only
/// where strides do not already give that; so channels-last spreads from the convolutions with no pass of its own.
class Lowering {
 public:
  Lowering(const Graph& graph, const StateSlots& state, const Support& support, ConstantPool& constants);
  Plan run();

  const Graph& graph() const { return graph_; }
  const Support& support() const { return support_; }
  int uses(NodeId id) const { return uses_[id]; }
  /// The node that is this one's only use, if it follows closely.
  std::optional<NodeId> only_reader(NodeId id) const;
  /// The slot of the state that this node's value will be stored to, or null.
  const StateSlot* stored_to(NodeId id) const;

  /// A node's value in whatever layout it has.
  View view(NodeId id);
  View dense(NodeId id, const Sizes& order);
  /// In any layout that has `axis` contiguous.
  View contiguous_along(NodeId id, int64_t axis);
  /// The axes from the largest stride to the smallest.
  Sizes order_of(const View& view) const;
  /// The order in which a node is best made so that a later reshape of it needs no copy, if there is such a reshape.
  std::optional<Sizes> order_wished_for(NodeId id) const;

  bool is_constant(const View& view) const { return plan_.buffers[view.buffer].storage == Storage::Constant; }
  Concatenations& concatenations() { return concatenations_; }

  View allocate(const Type& type, const Sizes& order);
  View constant(const Tensor& value);
  void define(NodeId id, View view);
  void emit(Step step) { plan_.steps.push_back(std::move(step)); }
  /// Emits a step for one node, and defines the node as the last thing written.
  void emit(NodeId id, std::vector<View> reads, std::vector<View> writes, Work work,
            std::vector<int> overwritable = {});
  void emit_copy(const View& from, const View& to, NodeId cause);

  std::shared_ptr<FusionGroup> group_of(NodeId id) const { return values_[id].open; }
  /// The open step that most recently took `id` as an operand, if it is still open.
  std::shared_ptr<FusionGroup> open_reader_of(NodeId id) const { return values_[id].reader.lock(); }
  void hold(NodeId id, const std::shared_ptr<FusionGroup>& step);
  void close(std::shared_ptr<FusionGroup> step);
  /// Closes the group that holds this node, if there is one.
  void settle(NodeId id);

 private:
  struct Lowered {
    std::optional<View> view;
    std::optional<Regrouped> regrouped;
    std::shared_ptr<FusionGroup> open;
    std::weak_ptr<FusionGroup> reader;
  };

  void lower(NodeId id);
  void lower_view(NodeId id);
  void lower_to_reference(NodeId id);

  View add_buffer(Buffer buffer, const Sizes& order);
  View gather(NodeId id, const Sizes& order);
  void close_stores();
  void deliver_outputs();
  void store_results();

  const Graph& graph_;
  const StateSlots& state_;
  const Support& support_;
  ConstantPool& constants_;
  std::vector<int> uses_;
  std::vector<NodeId> last_user_;
  std::vector<Lowered> values_;
  Concatenations concatenations_;
  std::map<NodeId, const StateSlot*> stored_;
  std::map<int, View> state_views_;
  std::vector<NodeId> open_stores_;
  std::vector<std::weak_ptr<FusionGroup>> open_layers_;
  /// Stand-ins for the symbols, by which strides are ranked.
  Sizes typical_symbols_;
  Plan plan_;
};

// Each of these lowers the node if its kernels can, and says whether it did.
bool fuse_into_layer(Lowering& lowering, NodeId id);
/// A scan between two flips, and a sum of widened integers, need neither the flips nor the cast.
bool fuse_into_reduction(Lowering& lowering, NodeId id);
bool lower_pointwise(Lowering& lowering, NodeId id);
bool lower_linalg(Lowering& lowering, NodeId id);
bool lower_resampling(Lowering& lowering, NodeId id);
bool lower_layer(Lowering& lowering, NodeId id);
bool lower_wide_product(Lowering& lowering, NodeId id);
bool lower_recurrence(Lowering& lowering, NodeId id);
bool lower_attention(Lowering& lowering, NodeId id);
bool lower_indexing(Lowering& lowering, NodeId id);
bool lower_integers(Lowering& lowering, NodeId id);
bool lower_reductions(Lowering& lowering, NodeId id);
bool lower_normalization(Lowering& lowering, NodeId id);
bool lower_pooling(Lowering& lowering, NodeId id);
bool lower_movement(Lowering& lowering, NodeId id);

/// Whether the layer that reads this node does its work, as for quantised weights.
bool is_part_of_a_layer(const Graph& graph, const Node& node);
/// The view of a node or, if it only widens 16-bit floats, of those.
View stored_view(Lowering& lowering, NodeId id);

}  // namespace kiln::engine
