#pragma once

#include "ir/graph.h"

// Patterns that IREE fuses and then fails to compile, or compiles wrongly. A barrier keeps their parts in separate
// dispatches.
namespace kiln::stablehlo {

/// An input, a weight or the like, or a view of one.
bool is_stored(Value x);

bool is_reduction(Value x);

/// The last step of a softmax, which must not fuse with a reduction after it.
bool is_softmax(Value x);

/// A batch of scores that something reads beside their softmax. IREE fails to write both from one dispatch.
bool is_shared_by_softmax(Value x);

/// A view of a computed slice, which a gather, a reversal or a product must not read directly.
bool is_view_of_slice(Value x);

/// The end of a norm or the like, whose rows overflow the stack if they are packed for a product in the same dispatch.
bool follows_reduction(Value x);

/// A broadcast, seen through views and casts. IREE crashes as it packs one for a product.
bool is_spread(Value x);

/// Whether pointwise steps make `x` from truth values in memory, which IREE fails to pad for a product.
bool follows_stored_mask(Value x);

/// Whether a reduction reads the result of one over other axes. Fused, the two give a wrong answer.
bool follows_other_reduction(Value reduction);

/// Whether the pointwise steps that follow a product would overflow IREE's stack if fused with it: more than one of
/// their results is kept, or they take a residual that would be packed for them in the dispatch of its own norm.
bool has_oversized_epilogue(Value product);

/// IREE merges the batch and the rows in the dispatch that computes such a product's factor, or an operand of its
/// epilogue. If it also packs them there, it mislays the rows of matrices that do not fill its tiles.
bool is_batched(Value product);

/// Whether something else reads the computed memory that `x` lies in. If it reads through a barrier, IREE loses sight
/// of it, and lets an operator that works in place overwrite that memory.
bool is_shared(Value x);

}  // namespace kiln::stablehlo
