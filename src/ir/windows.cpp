#include "ir/windows.h"

#include <algorithm>

#include "core/integers.h"

namespace kiln {
namespace {

constexpr int64_t kMaxWindowSetting = int64_t{1} << 24;

PoolSpan adaptive_span(int64_t position, int64_t input, int64_t output) {
  const auto first = static_cast<int64_t>(static_cast<__int128_t>(position) * input / output);
  const auto end = static_cast<int64_t>((static_cast<__int128_t>(position + 1) * input + output - 1) / output);
  return {first, end - first, 1, end - first};
}

}  // namespace

Attributes attributes_of(const Window& window) {
  return {{"stride", window.stride},
          {"dilation", window.dilation},
          {"pad_before", window.pad_before},
          {"pad_after", window.pad_after}};
}

Window window_of(const Attributes& attributes, size_t rank) {
  const auto read = [&](std::string_view name, int64_t least) {
    const Sizes& values = attributes.integers(name);
    const auto in_range = [&](int64_t value) { return value >= least && value <= kMaxWindowSetting; };
    require<ShapeError>(values.size() == rank && std::ranges::all_of(values, in_range), "{} is {}", name, values);
    return values;
  };
  return {read("stride", 1), read("dilation", 1), read("pad_before", 0), read("pad_after", 0)};
}

Dim window_slack(const Window& window, size_t axis, const Dim& size, const Dim& kernel) {
  return size + window.pad_before[axis] + window.pad_after[axis] - (kernel - 1) * window.dilation[axis] - 1;
}

Dim window_count(const Window& window, size_t axis, const Dim& size, const Dim& kernel, bool ceil) {
  const int64_t stride = window.stride[axis];
  const Dim slack = window_slack(window, axis, size, kernel);
  Dim count = floor_divide(ceil ? slack + (stride - 1) : slack, stride) + 1;
  // Rounding up never adds a window that would start beyond the input.
  if (ceil) count = min(count, ceil_divide(size + window.pad_before[axis], stride));
  require<ShapeError>(may_be_at_most(1, kernel) && may_be_at_most(1, count),
                      "a window of {} does not fit in a size of {}", kernel, size);
  return count;
}

std::vector<std::vector<PoolSpan>> pool_spans(const Attributes& attributes, const Sizes& input, const Sizes& output) {
  std::vector<std::vector<PoolSpan>> spans(input.size() - 2);
  const bool adaptive = attributes.has("adaptive");
  const Window window = adaptive ? Window() : window_of(attributes, spans.size());
  const bool counts_padding = attributes.flag("count_padding");
  for (size_t axis = 0; axis < spans.size(); ++axis) {
    const int64_t size = input[axis + 2];
    const int64_t kernel = adaptive ? 0 : attributes.dims("kernel")[axis].constant();
    for (int64_t position = 0; position < output[axis + 2]; ++position) {
      if (adaptive) {
        spans[axis].push_back(adaptive_span(position, size, output[axis + 2]));
        continue;
      }
      const int64_t step = window.dilation[axis];
      const int64_t start = position * window.stride[axis] - window.pad_before[axis];
      const auto taps_before = [&](int64_t end) {
        return std::min(kernel, divide_up(std::max<int64_t>(end - start, 0), step));
      };
      const int64_t count = taps_before(size) - taps_before(0);
      const int64_t divisor = counts_padding ? taps_before(size + window.pad_after[axis]) : count;
      spans[axis].push_back({count > 0 ? start + taps_before(0) * step : 0, count, step, divisor});
    }
    if (!attributes.has("divisor")) continue;
    for (PoolSpan& span : spans[axis]) span.divisor = axis == 0 ? attributes.integer("divisor") : 1;
  }
  return spans;
}

}  // namespace kiln
