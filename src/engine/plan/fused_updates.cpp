#include "engine/plan/fused_updates.h"

#include <algorithm>

#include "engine/plan/in_place.h"
#include "engine/plan/views.h"

namespace kiln::engine {
namespace {

// A gradient smaller than this stays in cache anyway.
constexpr int64_t kMinElements = int64_t{1} << 19;

// Where the loop reads the product, if the two may be joined.
std::optional<size_t> joining_read(const Plan& plan, const Step& product, const Step& loop,
                                   const std::vector<int>& reads) {
  const LayerStep* layer = product.layer();
  if (layer == nullptr || layer->op != Op::MatMul || layer->has_epilogue() ||
      layer->weights.format != Format::Float32 || product.reads.size() != 2 || loop.loop() == nullptr ||
      std::ranges::any_of(loop.loop()->formula.outputs, &Formula::Output::sums)) {
    return std::nullopt;
  }
  const View& result = product.writes[0];
  const auto in_state = [&](const View& view) { return plan.buffers[view.buffer].storage == Storage::State; };
  const auto read = std::ranges::find(loop.reads, result.buffer, &View::buffer);
  const bool fits =
      result.shape.size() == 2 && is_static(result.shape) && kiln::product(result.shape).constant() >= kMinElements &&
      plan.buffers[result.buffer].storage == Storage::Arena && reads[result.buffer] == 1 && read != loop.reads.end() &&
      same_layout(*read, result) && is_dense(result, {0, 1}) && std::ranges::all_of(loop.writes, in_state) &&
      std::ranges::none_of(product.reads, in_state) && loop.reads.size() + loop.writes.size() <= kMaxBandedArrays;
  return fits ? std::optional<size_t>(read - loop.reads.begin()) : std::nullopt;
}

Step joined(const Step& product, const Step& loop, size_t gradient) {
  Step step{product.operators + "+" + loop.operators, product.origin, product.reads, loop.writes,
            BandedStep{{product, loop}, gradient}};
  for (size_t i = 0; i < loop.reads.size(); ++i) {
    if (i != gradient) step.reads.push_back(loop.reads[i]);
  }
  return step;
}

}  // namespace

void fuse_updates(Plan& plan) {
  const std::vector<int> reads = read_counts(plan);
  std::vector<Step> steps;
  for (Step& step : plan.steps) {
    if (const auto gradient = steps.empty() ? std::nullopt : joining_read(plan, steps.back(), step, reads)) {
      steps.back() = joined(steps.back(), step, *gradient);
    } else {
      steps.push_back(std::move(step));
    }
  }
  plan.steps = std::move(steps);
}

}  // namespace kiln::engine
