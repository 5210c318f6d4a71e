#pragma once

#include <optional>

#include "engine/plan/plan.h"

namespace kiln::engine {

class Lowering;

/// Lets the parts of a concatenation be made in their places within it, so that joining them copies nothing.
class Concatenations {
 public:
  explicit Concatenations(const Graph& graph);

  /// The place for a node that is to be made with its axes in about this order, if it has one. The innermost axis
  /// is then contiguous, and the caller must write the node there.
  std::optional<View> claim_place(Lowering& lowering, NodeId id, const Sizes& order);

  /// Copies in the parts that were made elsewhere, and defines the node.
  void lower(Lowering& lowering, NodeId id);

 private:
  View whole_of(Lowering& lowering, NodeId concat, const Sizes& order, int depth);
  /// Where `count` of a concatenation's parts lie, from `first` on.
  View run_of(Lowering& lowering, NodeId concat, size_t first, size_t count, const Sizes& order, int depth);

  struct Use {
    NodeId concat = -1;
    size_t position = 0;
  };

  const Graph& graph_;
  /// Each node's place in the last concatenation that reads it.
  std::vector<Use> last_use_;
  std::map<NodeId, View> wholes_;
  std::map<NodeId, Shape> starts_;
  std::map<NodeId, View> placed_;
};

}  // namespace kiln::engine
