#pragma once

#include "ir/graph.h"

namespace kiln {

/// What `x` is a view of, or else `x` itself.
Value beneath_views(Value x);

/// Of a constant, or of views of one that have fixed sizes. Otherwise undefined.
Tensor contents_of(Value x);

}  // namespace kiln
