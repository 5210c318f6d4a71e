#include "engine/plan/fused_blocks.h"

#include <algorithm>
#include <utility>

#include "engine/plan/in_place.h"
#include "engine/plan/views.h"

namespace kiln::engine {
namespace {

// Every part keeps its result's buffer, for the shapes at which they run one by one.
Step joined(std::span<const Step> steps, size_t depthwise) {
  Step whole{.origin = steps[depthwise].origin, .work = BlockStep{{steps.begin(), steps.end()}, depthwise}};
  for (const Step& step : steps) {
    whole.reads.insert(whole.reads.end(), step.reads.begin(), step.reads.end());
    whole.writes.push_back(step.writes[0]);
    whole.operators += (whole.operators.empty() ? "" : "+") + step.operators;
  }
  return whole;
}

bool is_bare_sum(const Step& step) {
  const LoopStep* loop = step.loop();
  return loop != nullptr && step.reads.size() == 1 && step.writes.size() == 1 && loop->formula.instructions.empty() &&
         loop->formula.outputs[0].sums;
}

class BlockFinder {
 public:
  explicit BlockFinder(const Plan& plan) : plan_(plan), reads_(read_counts(plan)) {}

  bool is_depthwise(const Step& step) const {
    return is_convolution(step) && step.layer()->addend < 0 && !step.layer()->input &&
           step.layer()->weights.format == Format::Float32 && step.reads[1].shape[1] == 1 && groups_of(step) > 1 &&
           step.reads[1].shape[0] == groups_of(step);
  }

  bool expands_for(const Step& step, const Step& depthwise) const {
    return is_convolution(step) && groups_of(step) == 1 && step.layer()->addend < 0 && feeds(step, depthwise);
  }

  bool follows(const Step& depthwise, const Step& step) const {
    if (is_convolution(step)) return groups_of(step) == 1 && feeds(depthwise, step);
    if (!is_bare_sum(step)) return false;
    const View result = permuted(depthwise.writes[0], channels_last(4));
    const View& read = step.reads[0];
    const View sums{.shape = result.shape, .strides = {result.shape[3], 0, 0, 1}};
    return read.buffer == result.buffer && read.offset == result.offset && same_layout(read, result) &&
           same_layout(step.writes[0], sums);
  }

 private:
  static int64_t groups_of(const Step& step) { return step.layer()->attributes.integer("groups"); }

  bool is_convolution(const Step& step) const {
    return step.layer() != nullptr && step.layer()->op == Op::Conv && step.writes[0].shape.size() == 4 &&
           product(step.reads[1].shape) != 0 && plan_.buffers[step.reads[1].buffer].storage == Storage::Constant &&
           plan_.buffers[step.writes[0].buffer].storage != Storage::State &&
           plan_.buffers[step.writes[0].buffer].storage != Storage::Input;
  }

  bool feeds(const Step& step, const Step& next) const {
    const View& result = step.writes[0];
    return covers_arena_buffer(plan_, result) && reads_[result.buffer] == 1 && next.reads[0].buffer == result.buffer &&
           next.reads[0].offset == 0 && same_layout(next.reads[0], result);
  }

  const Plan& plan_;
  std::vector<int> reads_;
};

}  // namespace

void fuse_blocks(Plan& plan) {
  const BlockFinder finder(plan);
  const std::vector<Step> old = std::exchange(plan.steps, {});
  const auto starts_block = [&](size_t i) {
    return i + 1 < old.size() && finder.is_depthwise(old[i + 1]) && finder.expands_for(old[i], old[i + 1]);
  };
  for (size_t first = 0; first < old.size();) {
    const size_t depthwise = starts_block(first) ? 1 : 0;
    size_t end = first + depthwise + 1;
    if (finder.is_depthwise(old[end - 1]) && end < old.size() && finder.follows(old[end - 1], old[end])) ++end;
    plan.steps.push_back(end - first == 1 ? old[first] : joined(std::span(old).subspan(first, end - first), depthwise));
    first = end;
  }
}

}  // namespace kiln::engine
