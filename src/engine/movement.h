#pragma once

#include "engine/lowering.h"

namespace kiln::engine {

/// The node that is this one's only use, if it follows closely.
std::optional<NodeId> only_reader(const Lowering& lowering, NodeId id);

// Each of these lowers the node if its kernels can, and says whether it did.
bool lower_cached_attention(Lowering& lowering, NodeId id);
bool lower_indexing(Lowering& lowering, NodeId id);
bool lower_integers(Lowering& lowering, NodeId id);
bool lower_lines(Lowering& lowering, NodeId id);

}  // namespace kiln::engine
