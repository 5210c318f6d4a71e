#include "passes/calibration.h"
#include <algorithm>
#include <utility>
#include "core/elements.h"
#include "ir/builder.h"
#include "ir/control.h"
#include "ir/rewrite.h"
#include "passes/integer_regions.h"
#include "passes/layer_weights.h"

namespace kiln {

void ChannelRanges::merge(const ChannelRanges& other) {
  samples += other.samples;
  const auto share = static_cast<float>(other.samples / samples);
  for (size_t i = 0; i < least.size(); ++i) {
    least[i] = std::min(least[i], other.least[i]);
    most[i] = std::max(most[i], other.most[i]);
    mean[i] = std::lerp(mean[i], other.mean[i], share);
    mean_square[i] = std::lerp(mean_square[i], other.mean_square[i], share);
  }
}

bool Calibration::add(const RangeProbe& probe, std::span<const Tensor> results) {
  const auto next = [&] { return elements_of<float>(std::exchange(results, results.subspan(1))[0]); };
  for (const NodeId id : probe.layers) {
    if (!std::ranges::all_of(results.first(5), all_finite)) return false;
    const ChannelRanges seen{next(), next(), next(), next(), next()[0]};
    const auto [entry, is_new] = layers.try_emplace(id, seen);
    if (!is_new) entry->second.merge(seen);
  }
  for (const NodeId id : probe.values) {
    ValueRange& range = values[id];
    const ValueRange seen{next()[0], next()[0], next()[0]};
    const double most = std::isnan(seen.most) ? HUGE_VAL : seen.most;
    range = {std::min(range.least, seen.least), std::max(range.most, most), range.count + seen.count};
  }
  return true;
}

RangeProbe probe_ranges(const Graph& graph) {
  RangeProbe probe;
  std::vector<NodeId> outputs;
  std::vector<NodeId> extremes;
  const std::vector<bool> needed = needs_range(graph);
  const auto watch = [&](NodeId id, Value x) {
    if (std::ranges::count(probe.values, id) > 0) return;
    for (Op extreme : {Op::Min, Op::Max}) extremes.push_back(reduce(extreme, x, axis_range(0, x.rank())).id());
    extremes.push_back(scalar(x.graph(), DType::Float32, product(x.shape())).id());
    probe.values.push_back(id);
  };
  const auto watch_channels = [&](const Rewriting& at) {
    const Value x = at.operands[0];
    const int channels = at.node.op == Op::Conv ? 1 : x.rank() - 1;
    Sizes axes = axis_range(0, x.rank());
    std::erase(axes, channels);
    Dim samples = 1;
    for (int64_t axis : axes) samples = samples * x.size(axis);
    if (samples == 0) return;
    for (Op extreme : {Op::Min, Op::Max}) outputs.push_back(flatten(reduce(extreme, x, axes)).id());
    for (const Value& power : {x, x * x}) outputs.push_back(flatten(mean(power, axes)).id());
    outputs.push_back(scalar(at.graph, DType::Float32, samples).id());
    probe.layers.push_back(at.id);
  };
  // The rows follow their node, so that its value need not be kept.
  probe.graph = rewrite(graph, [&](const Rewriting& at) {
    if (at.node.op != Op::Take && layer_weights_of(graph, at.node)) watch_channels(at);
    const Value result = at.copy();
    const auto may_be_empty = [&](const Dim& size) { return depends_on_data(at.graph, size); };
    if (!needed[at.id] || std::ranges::any_of(result.shape(), may_be_empty)) return result;
    if (at.node.op == Op::Conv && product(at.operands[0].shape()) != 0) watch(at.node.operands[0], at.operands[0]);
    watch(at.id, result);
    return result;
  });
  outputs.insert(outputs.end(), extremes.begin(), extremes.end());
  probe.graph.outputs = std::move(outputs);
  probe.graph.state_writes.clear();
  probe.graph.input_writes.clear();
  return probe;
}

}  // namespace kiln
