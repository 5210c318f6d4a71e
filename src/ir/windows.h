#pragma once

#include "core/window.h"
#include "ir/attributes.h"

namespace kiln {

Attributes attributes_of(const Window& window);

/// Throws ShapeError unless the window is well formed and has `rank` axes.
Window window_of(const Attributes& attributes, size_t rank);

/// By how much the padded input is longer than a window of `kernel` taps.
Dim window_slack(const Window& window, size_t axis, const Dim& size, const Dim& kernel);

/// How many places a window of `kernel` taps takes along `axis` of an input of `size`.
Dim window_count(const Window& window, size_t axis, const Dim& size, const Dim& kernel, bool ceil = false);

/// For each spatial axis of a pooling node, what each result position reads. The shapes include batch and channels.
std::vector<std::vector<PoolSpan>> pool_spans(const Attributes& attributes, const Sizes& input, const Sizes& output);

}  // namespace kiln
