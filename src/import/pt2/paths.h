#pragma once

#include "ir/module.h"

// A method is traced once for each path that Python may take through it. These join two traces into one method.
// `path` has the other's inputs, and its symbols go on from the other's.
namespace kiln {

/// State: whether a method has made the changes that only its first call makes.
inline const std::string kIsInitialized = "kiln_is_initialized";

/// Takes `path` where its guards hold. Throws UnsupportedError if the two differ in their kinds of results.
Method with_path_for_other_sizes(const Method& method, const Method& path);

/// Takes `path` until the state says otherwise, which it does afterwards if the path `initializes`.
Method with_path_for_first_call(const Method& method, const Method& path, bool initializes);

}  // namespace kiln
