// A depthwise convolution and its neighbours run depth first at the sizes where that pays, and one by one otherwise.
#include <array>

#include "engine/cpu/bind_layer.h"
#include "engine/cpu/layer_shapes.h"
#include "kernels/conv/depthwise_block.h"

namespace kiln::engine::cpu {
namespace {

constexpr size_t kMaxPartArrays = 8;

// One of the joined steps, and where its arrays are among the block's.
struct Part {
  const Step* step;
  std::vector<size_t> places;

  template <class Body>
  auto with_arguments(const KernelArguments& arguments, const Body& body) const {
    std::array<void*, kMaxPartArrays> own{};
    for (size_t i = 0; i < places.size(); ++i) own[i] = arguments.arrays[places[i]];
    return body(KernelArguments{own.data(), arguments.scratch, arguments.upcoming});
  }

  kernels::LayerCall call_in(const KernelArguments& arguments, const std::byte* packed) const {
    return with_arguments(arguments, [&](const KernelArguments& own) {
      return call_of(*step->layer(), places.size() - 1, own, {packed});
    });
  }
};

class BlockBinder {
 public:
  BlockBinder(const BlockStep& block, const BindContext& context) : context_(context), depthwise_(block.depthwise) {
    size_t read = 0;
    for (const Step& step : block.parts) {
      Part part{&step, {}};
      for (size_t i = 0; i < step.reads.size(); ++i) part.places.push_back(read++);
      part.places.push_back(context.arrays.size() - block.parts.size() + parts_.size());
      arrays_.emplace_back();
      for (size_t place : part.places) arrays_.back().push_back(context[place]);
      parts_.push_back(std::move(part));
    }
  }

  BoundKernel bind() const {
    const std::shared_ptr<const kernels::DepthwiseBlock> block = kernels::DepthwiseBlock::plan(shape(), context_.cpu());
    BoundKernel kernel = block ? bind_whole(block) : BoundKernel();
    size_t done = 0;
    if (block) done = depthwise_ + (block->projects() || has_sums() ? 2 : 1);
    for (size_t i = done; i < parts_.size(); ++i) append(kernel, parts_[i], cpu::bind(*parts_[i].step, context_of(i)));
    return kernel;
  }

 private:
  bool has_sums() const { return parts_.back().step->layer() == nullptr; }
  const LayerStep& layer(size_t i) const { return *parts_[i].step->layer(); }
  BindContext context_of(size_t i) const { return context_.over(arrays_[i]); }

  kernels::BlockShape shape() const {
    const auto shape_of = [&](size_t i) {
      return conv_shape(layer(i).attributes, arrays_[i][0], arrays_[i][1], arrays_[i].back());
    };
    kernels::BlockShape shape{.depthwise = shape_of(depthwise_), .sums = has_sums()};
    if (depthwise_ > 0) shape.expansion = {shape_of(0), options_for(layer(0), context_of(0))};
    if (depthwise_ + 1 < parts_.size() && !has_sums())
      shape.projection = {shape_of(depthwise_ + 1), options_for(layer(depthwise_ + 1), context_of(depthwise_ + 1))};
    return shape;
  }

  BoundKernel bind_whole(const std::shared_ptr<const kernels::DepthwiseBlock>& block) const {
    double flops = 0;
    const auto packed = [&](size_t i, const kernels::Packer& packer) {
      flops += flops_of(layer(i), context_of(i));
      return context_of(i).packed(1, layer(i).weights.format, {block, &packer});
    };
    const std::byte* expansion = depthwise_ > 0 ? packed(0, block->expansion_weights()) : nullptr;
    const std::byte* taps = packed(depthwise_, block->depthwise_weights());
    const std::byte* projection = block->projects() ? packed(depthwise_ + 1, block->projection_weights()) : nullptr;
    const auto run = [=, parts = parts_, depthwise = depthwise_, sums = has_sums()](const KernelArguments& arguments) {
      kernels::BlockCall call{.depthwise = parts[depthwise].call_in(arguments, taps), .scratch = arguments.scratch};
      if (depthwise > 0) call.expansion = parts[0].call_in(arguments, expansion);
      if (block->projects()) call.projection = parts.back().call_in(arguments, projection);
      if (sums) call.sums = arguments.at(parts.back().places.back());
      block->run(call);
    };
    BoundKernel kernel{block->name(), run, block->scratch_bytes(), flops};
    for (int thread = 0; thread < context_.cpu().threads(); ++thread)
      kernel.first_reads.push_back(block->first_weights(expansion, thread));
    return kernel;
  }

  static void append(BoundKernel& kernel, const Part& part, BoundKernel next) {
    kernel.name += (kernel.run ? "+" : "") + next.name;
    if (!kernel.run) kernel.first_reads = next.first_reads;
    kernel.run = [first = std::move(kernel.run), part, then = std::move(next.run),
                  reads = std::move(next.first_reads)](const KernelArguments& arguments) {
      if (first) first({arguments.arrays, arguments.scratch, reads.empty() ? arguments.upcoming : reads.data()});
      part.with_arguments(arguments, then);
    };
    kernel.scratch_bytes = std::max(kernel.scratch_bytes, next.scratch_bytes);
    kernel.flops += next.flops;
  }

  const BindContext& context_;
  size_t depthwise_;
  std::vector<Part> parts_;
  std::vector<std::vector<Array>> arrays_;
};

}  // namespace

BoundKernel bind(const BlockStep& step, const BindContext& context) { return BlockBinder(step, context).bind(); }

}  // namespace kiln::engine::cpu
