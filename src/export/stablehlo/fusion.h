#pragma once

#include "ir/graph.h"

// Patterns that IREE fuses and then fails to compile. A barrier keeps their parts in separate dispatches.
namespace kiln::stablehlo {

/// The last step of a softmax, which must not fuse with a reduction after it.
bool is_softmax(Value x);

/// A view of a computed slice, which a gather, a reversal or a product must not read directly.
bool is_view_of_slice(Value x);

/// Whether more than one result is kept of the pointwise steps that follow a product, which overflows IREE's stack.
bool has_forked_epilogue(Value product);

}  // namespace kiln::stablehlo
