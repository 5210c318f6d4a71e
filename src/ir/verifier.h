#pragma once

#include "ir/module.h"

namespace kiln {

/// Checks what `Graph::add` cannot see from one node: roots, names, and that state is used with its own type.
/// Throws ShapeError.
void verify(const Module& module);

/// Runs every shape rule again on real sizes, which settles what symbols left open. Kernels rely on this.
/// It stops at the first branch, loop or size from the data. Throws InputError, naming the user's module.
void verify_sizes(const Graph& graph, SymbolValues values);

/// Works out the symbols from the shapes of a call's inputs, and checks count, dtypes, bounds and guards.
/// Throws InputError in the caller's own names.
Sizes bind_symbols(const Method& method, std::span<const Tensor> inputs);

}  // namespace kiln
