#pragma once

#include <optional>

#include "ir/builder.h"

// Markers divide a forward graph into segments, by the order of its nodes. Like all gradient markers, they go when the
// graph is simplified.
namespace kiln {

/// What a backward pass computes again of a segment, so that it need not be kept.
enum class Recomputation : uint8_t {
  Nothing,
  /// What takes one pass over values that are kept anyway.
  Cheap,
  All,
  /// As `All`. But if the backward pass needs nothing that follows from the segment, it is only computed then.
  Deferred,
};

inline void start_segment(Graph& graph, Recomputation kind) {
  graph.add(Op::Detach, {scalar(graph, DType::Float32, 0.0)},
            {{"kept", flag(true)}, {"segment", static_cast<int64_t>(kind)}});
}

inline std::optional<Recomputation> segment_started_by(const Node& node) {
  if (node.op != Op::Detach || !node.attributes.has("segment")) return std::nullopt;
  return static_cast<Recomputation>(std::clamp<int64_t>(node.attributes.integer("segment"), 0, 3));
}

}  // namespace kiln
