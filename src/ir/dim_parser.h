#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/dim.h"

namespace kiln {

/// Gives the meaning of a name, with any subscripts and calls that follow it: `s0` or `L['x'].size()[2]`.
using NameResolver = std::function<Dim(const std::string& name)>;

/// Reads a size or a condition, written in Python or as SymPy's `srepr`. The text is parsed, never run.
Dim parse_dim(std::string_view text, const NameResolver& resolve);

/// A resolver for the names of `symbols`, which must outlive it.
NameResolver symbol_resolver(const std::vector<Symbol>& symbols);

}  // namespace kiln
