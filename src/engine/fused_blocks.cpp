#include "engine/fused_blocks.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/layer_shapes.h"
#include "engine/layer_step.h"
#include "engine/sharing.h"
#include "engine/views.h"
#include "ir/quantized.h"
#include "kernels/depthwise_block.h"

namespace kiln::engine {
namespace {

constexpr size_t kMaxPartArrays = 8;

// One of the joined steps, and where its arrays are among the block's.
struct Member {
  Step step;
  std::vector<size_t> places;

  std::vector<Array> arrays_in(const Site& site) const {
    std::vector<Array> arrays;
    arrays.reserve(places.size());
    for (size_t place : places) arrays.push_back(site[place]);
    return arrays;
  }

  template <class Body>
  auto with_frame(const Frame& frame, const Body& body) const {
    std::array<void*, kMaxPartArrays> own{};
    for (size_t i = 0; i < places.size(); ++i) own[i] = frame.arrays[places[i]];
    return body(Frame{own.data(), frame.scratch, frame.upcoming});
  }

  kernels::LayerCall call_in(const Frame& frame, const float* packed) const {
    return with_frame(frame, [&](const Frame& own) { return step.layer->call_in(own, packed); });
  }
};

class Block {
 public:
  Block(std::vector<Member> members, size_t depthwise) : members_(std::move(members)), depthwise_(depthwise) {}

  Launch bind(const Site& site) const {
    std::vector<std::vector<Array>> arrays;
    std::vector<Site> sites;
    for (const Member& member : members_) {
      arrays.push_back(member.arrays_in(site));
      sites.push_back({arrays.back(), site.symbols, site.settings, site.packings});
    }
    const std::shared_ptr<const kernels::DepthwiseBlock> block =
        site.settings.low_memory ? nullptr : kernels::DepthwiseBlock::plan(shape_at(sites), site.machine());
    Launch launch = block ? bind_whole(block, sites) : Launch();
    size_t done = 0;
    if (block) done = depthwise_ + (block->projects() || has_sums() ? 2 : 1);
    for (size_t i = done; i < members_.size(); ++i) append(launch, members_[i], members_[i].step.bind(sites[i]));
    return launch;
  }

 private:
  bool has_sums() const { return !members_.back().step.layer; }

  kernels::BlockShape shape_at(const std::vector<Site>& sites) const {
    const auto shape_of = [&](size_t i) {
      return conv_shape(members_[i].step.layer->node.attributes, sites[i][0], sites[i][1], sites[i].arrays.back());
    };
    kernels::BlockShape shape{.depthwise = shape_of(depthwise_), .sums = has_sums()};
    if (depthwise_ > 0) shape.expansion = shape_of(0);
    if (depthwise_ + 1 < members_.size() && !has_sums()) shape.projection = shape_of(depthwise_ + 1);
    return shape;
  }

  Launch bind_whole(const std::shared_ptr<const kernels::DepthwiseBlock>& block, const std::vector<Site>& sites) const {
    double flops = 0;
    const auto packed = [&](size_t i, const kernels::Packer& packer) {
      flops += members_[i].step.layer->flops(sites[i]);
      return members_[i].step.layer->packed_by(packer, sites[i]);
    };
    const float* expansion = depthwise_ > 0 ? packed(0, block->expansion_weights()) : nullptr;
    const float* taps = packed(depthwise_, block->depthwise_weights());
    const float* projection = block->projects() ? packed(depthwise_ + 1, block->projection_weights()) : nullptr;
    const auto run = [=, this](const Frame& frame) {
      kernels::BlockCall call{.depthwise = members_[depthwise_].call_in(frame, taps), .scratch = frame.scratch};
      if (depthwise_ > 0) call.expansion = members_[0].call_in(frame, expansion);
      if (block->projects()) call.projection = members_.back().call_in(frame, projection);
      if (has_sums()) call.sums = frame.at(members_.back().places.back());
      block->run(call);
    };
    Launch launch{block->name(), run, block->scratch_bytes(), flops};
    for (int slot = 0; slot < sites[0].machine().threads(); ++slot)
      launch.first_reads.push_back(block->first_weights(expansion, slot));
    return launch;
  }

  static void append(Launch& launch, const Member& member, Launch next) {
    launch.kernel += (launch.run ? "+" : "") + next.kernel;
    if (!launch.run) launch.first_reads = next.first_reads;
    launch.run = [first = std::move(launch.run), &member, then = std::move(next.run),
                  reads = std::move(next.first_reads)](const Frame& frame) {
      if (first) first({frame.arrays, frame.scratch, reads.empty() ? frame.upcoming : reads.data()});
      member.with_frame(frame, then);
    };
    launch.scratch_bytes = std::max(launch.scratch_bytes, next.scratch_bytes);
    launch.flops += next.flops;
  }

  std::vector<Member> members_;
  size_t depthwise_;
};

// Every member keeps its result's buffer, for the shapes at which they run one by one.
Step joined(std::span<const Step> steps, size_t depthwise) {
  Step whole{.origin = steps[depthwise].origin};
  std::vector<Member> members;
  for (const Step& step : steps) {
    Member& member = members.emplace_back(Member{step, {}});
    for (const View& view : step.reads) {
      member.places.push_back(whole.reads.size());
      whole.reads.push_back(view);
    }
    whole.operators += (whole.operators.empty() ? "" : "+") + step.operators;
  }
  for (Member& member : members) {
    member.places.push_back(whole.reads.size() + whole.writes.size());
    whole.writes.push_back(member.step.writes[0]);
  }
  whole.bind = [block = std::make_shared<const Block>(std::move(members), depthwise)](const Site& site) {
    return block->bind(site);
  };
  return whole;
}

class BlockFinder {
 public:
  explicit BlockFinder(const Plan& plan) : plan_(plan), reads_(plan.buffers.size()) {
    for (const Step& step : plan.steps) {
      for (const View& view : step.reads) ++reads_[view.buffer];
    }
  }

  bool is_depthwise(const Step& step) const {
    return is_convolution(step) && step.layer->addend < 0 && step.reads[1].shape[1] == 1 && groups_of(step) > 1 &&
           step.reads[1].shape[0] == groups_of(step);
  }

  bool expands_for(const Step& step, const Step& depthwise) const {
    return is_convolution(step) && groups_of(step) == 1 && step.layer->addend < 0 && feeds(step, depthwise);
  }

  bool follows(const Step& depthwise, const Step& step) const {
    if (is_convolution(step)) return groups_of(step) == 1 && feeds(depthwise, step);
    if (step.form != StepForm::Sum) return false;
    const View result = permuted(depthwise.writes[0], channels_last(4));
    const View& read = step.reads[0];
    const View sums{.shape = result.shape, .strides = {result.shape[3], 0, 0, 1}};
    return read.buffer == result.buffer && read.offset == result.offset && same_layout(read, result) &&
           same_layout(step.writes[0], sums);
  }

 private:
  static int64_t groups_of(const Step& step) { return step.layer->node.attributes.integer("groups"); }

  bool is_convolution(const Step& step) const {
    return step.layer && plain_form(step.layer->node.op) == Op::Conv && step.layer->input_factors < 0 &&
           step.writes[0].shape.size() == 4 && product(step.reads[1].shape) != 0 &&
           plan_.buffers[step.reads[1].buffer].storage == Storage::Constant &&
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
