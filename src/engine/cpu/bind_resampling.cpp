// Resizing, padding from the edges, sampling, overlapping windows and sparse products.
#include "core/elements.h"
#include "engine/cpu/bind.h"
#include "ir/resize.h"
#include "ir/sampling.h"
#include "kernels/data/sparse_product.h"
#include "kernels/resample/overlap_add.h"
#include "kernels/resample/sampling.h"
#include "kernels/resample/separable.h"
#include "reference/interpreter.h"

namespace kiln::engine::cpu {
namespace {

// The tables are those of the operator's expansion, so that both read the very same samples.
std::optional<kernels::AxisMap> map_of(Op op, const Sizes& input, int axis, const Attributes& attributes) {
  Graph graph;
  const std::vector<Filter> filters = filters_of(graph, op, {DType::Float32, to_shape(input)}, axis, attributes);
  if (filters.empty()) return std::nullopt;
  for (const Filter& filter : filters) {
    for (Value part :
         {filter.positions, filter.weights.value_or(filter.positions), filter.inside.value_or(filter.positions)})
      graph.outputs.push_back(part.id());
  }
  std::map<std::string, Tensor> no_state;
  const std::vector<Tensor> tables = reference::run(graph, {}, {}, no_state);
  kernels::AxisMap map{input[axis]};
  const int64_t size = tables[0].shape()[0];
  for (int64_t position = 0; position < size; ++position) {
    for (size_t i = 0; i < filters.size(); ++i) {
      const Tensor* own = &tables[3 * i];
      const int64_t taps = own[0].size() / size;
      for (int64_t at = position * taps; at < (position + 1) * taps; ++at) {
        if (filters[i].inside && own[2].data<uint8_t>()[at] == 0) continue;
        map.indices.push_back(own[0].data<int64_t>()[at]);
        require_in_range(map.indices.back() >= 0 && map.indices.back() < map.extent);
        if (filters[i].weights) map.weights.push_back(own[1].data<float>()[at]);
      }
    }
    map.starts.push_back(std::ssize(map.indices));
  }
  return map;
}

BoundKernel bind_filter(const OperatorStep& step, const BindContext& context) {
  const bool is_gradient = step.op == Op::ResizeGrad || step.op == Op::EdgePadGrad;
  const Attributes attributes = step.attributes.bound(context.symbols);
  Sizes shape;
  std::vector<std::optional<kernels::AxisMap>> maps;
  for (int64_t axis : attributes.integers("order")) {
    shape.push_back(context[0].shape[axis]);
    auto& map =
        maps.emplace_back(map_of(step.op, context[is_gradient ? 1 : 0].shape, static_cast<int>(axis), attributes));
    if (map && is_gradient) map = map->transposed();
  }
  if (std::ranges::none_of(maps, [](const auto& map) { return map.has_value(); })) return bind(CopyStep(), context);
  const auto filter = std::make_shared<const kernels::SeparableFilter>(shape, std::move(maps), context.cpu());
  return {
      "separable_filter",
      [filter](const KernelArguments& arguments) { filter->run(arguments.at(0), arguments.at(1), arguments.scratch); },
      filter->scratch_bytes()};
}

kernels::SampleFilter sample_filter(const Attributes& attributes, const Sizes& image) {
  // The kernel compares coordinates with sizes in float32, and counts pixels in 32 bits.
  constexpr int64_t kMostSize = int64_t{1} << 24;
  using enum kernels::TapPadding;
  const std::string& padding = attributes.text("padding");
  const Sizes spatial(image.rbegin(), image.rend() - 2);
  require<InputError>(std::ranges::max(spatial) <= kMostSize && element_count(spatial) <= INT32_MAX,
                      "An image of {} is sampled, but the limits are 2^24 pixels along an axis and 2^31 in all.",
                      image);
  kernels::SampleFilter filter{.rank = static_cast<int>(spatial.size()),
                               .padding = padding == "zeros" ? Zeros : (padding == "border" ? Border : Reflection),
                               .aligns_corners = attributes.flag("align_corners")};
  for (size_t coordinate = 0; coordinate < spatial.size(); ++coordinate) {
    const std::vector<Cubic> taps = tap_weights(attributes, coordinate);
    filter.taps = static_cast<int>(taps.size());
    filter.sizes[coordinate] = static_cast<int32_t>(spatial[coordinate]);
    for (size_t tap = 0; tap < taps.size(); ++tap) std::ranges::copy(taps[tap], filter.polynomials[coordinate][tap]);
  }
  return filter;
}

BoundKernel bind_samples(const OperatorStep& step, const BindContext& context) {
  const bool reads = step.op == Op::Sample;
  const Sizes& image = context[reads ? 0 : 2].shape;
  const int64_t pixels = element_count({image.begin() + 2, image.end()});
  require<InputError>(pixels > 0, "An image with no pixels is sampled.");
  const kernels::Sampling sampling({sample_filter(step.attributes, image), image[0], image[1], pixels,
                                    context[1].shape[1], step.attributes.flag("channels_last")},
                                   context.cpu());
  return {"sample",
          [sampling, reads](const KernelArguments& arguments) {
            reads ? sampling.read(arguments.at(0), arguments.at(1), arguments.at(2), arguments.scratch)
                  : sampling.spread(arguments.at(2), arguments.at(1), arguments.at(0), arguments.scratch);
          },
          sampling.scratch_bytes()};
}

BoundKernel bind_fold(const OperatorStep& step, const BindContext& context) {
  const Array& x = context[0];
  const Array& y = context[1];
  const auto leading = std::ssize(y.shape) - std::ssize(step.attributes.dims("size"));
  LoopNest windows{{x.shape.begin() + leading, x.shape.end()}, {{x.strides.begin() + leading, x.strides.end()}, {}}};
  for (const char* name : {"dilation", "stride"}) {
    for (int64_t axis = leading; axis < std::ssize(y.shape); ++axis)
      windows.strides[1].push_back(y.strides[axis] *
                                   step.attributes.dims(name)[axis - leading].evaluate(context.symbols));
  }
  const kernels::OverlapAdd kernel({{x.shape.begin(), x.shape.begin() + leading}, {x.strides}}, windows,
                                   element_count({y.shape.begin() + leading, y.shape.end()}), context.cpu());
  return {"overlap_add", [kernel](const KernelArguments& arguments) { kernel.run(arguments.at(0), arguments.at(1)); }};
}

BoundKernel bind_sparse_product(const OperatorStep& step, const BindContext& context) {
  const size_t result = context.arrays.size() - 1;
  const Array& table = context[0];
  const kernels::SparseProduct product({table.shape[0], table.strides[0], table.shape[1], context[1].size(),
                                        context[result].shape[0], step.attributes.flag("largest")},
                                       context.cpu());
  const auto run = [product, result, has_targets = context[1].shape.size() == 1,
                    has_weights = is_floating(context[result - 1].dtype)](const KernelArguments& arguments) {
    const kernels::SparseEntries entries{arguments.at<int64_t>(1), has_targets ? arguments.at<int64_t>(2) : nullptr,
                                         has_weights ? arguments.at(result - 1) : nullptr};
    require_in_range(product.run(arguments.at(0), entries, arguments.at(result), arguments.scratch));
  };
  return {"sparse_product", run, product.scratch_bytes(),
          2.0 * static_cast<double>(context[1].size()) * static_cast<double>(table.shape[1])};
}

BoundKernel bind_view(const OperatorStep& step, const BindContext& /*context*/) {
  fail("'{}' is planned as strides, and is never a step.", step.op);
}

}  // namespace

Binder resampling_binder(Op op, DType dtype) {
  if (op == Op::Unfold) return bind_view;
  if (dtype != DType::Float32) return nullptr;
  switch (op) {
    case Op::Resize:
    case Op::ResizeGrad:
    case Op::EdgePad:
    case Op::EdgePadGrad: return bind_filter;
    case Op::Sample:
    case Op::SampleGrad: return bind_samples;
    case Op::Fold: return bind_fold;
    case Op::SparseMatMul: return bind_sparse_product;
    default: return nullptr;
  }
}

}  // namespace kiln::engine::cpu
