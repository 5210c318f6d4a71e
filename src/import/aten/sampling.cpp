// Operators that read an image at computed positions, or through windows.
#include "ir/sampling.h"

#include <algorithm>

#include "import/rules.h"
#include "ir/control.h"

namespace kiln::aten {
namespace {

Value detached_floor(Value x) { return detach(unary(Op::Floor, x)); }

// To [image, channel, point], from points [image, ..., coordinate] in pixels.
Value samples_of(Value x, Value points, const std::string& mode, const std::string& padding = "zeros",
                 bool aligned = false) {
  const Dim count = product(points.shape().without_first(1).without_last(1));
  return x.graph().add(Op::Sample, {x, reshape(points, {points.size(0), count, points.size(-1)})},
                       {{"mode", mode},
                        {"padding", padding},
                        {"align_corners", flag(aligned)},
                        {"derivatives", Sizes(x.shape().without_first(2).size(), 0)}});
}

// The padding moves the points themselves, but for a cubic filter each of its taps.
Results grid_sample(const AtenCall& call) {
  const std::string mode = std::array{"linear", "nearest", "cubic"}.at(call.integer("interpolation_mode"));
  const std::string padding = std::array{"zeros", "border", "reflection"}.at(call.integer("padding_mode"));
  const bool aligned = call.flag_or("align_corners", false);
  const Value x = call.self();
  const Value sizes = sizes_by_coordinate(x.graph(), x.dtype(), x.shape().without_first(2));
  const Value unit = call.tensor("grid") + 1;
  const Value at = aligned ? unit * ((sizes - 1) / 2) : unit * (sizes / 2) - 0.5;
  return reshape(mode == "cubic" ? samples_of(x, at, mode, padding, aligned)
                                 : samples_of(x, padded_coordinate(at, sizes, padding, aligned), mode),
                 call.result_type().shape);
}

// Each bin is a weighted sum of pixels. Where each box has its own number of samples, all take the most that any
// needs, and the extra ones read nothing.
Results roi_align(const AtenCall& call) {
  Graph& graph = call.graph();
  const Value x = call.self();
  const Value boxes = detach(call.tensor("rois"));
  const bool aligned = call.flag_or("aligned", false);
  const int64_t ratio = call.integer("sampling_ratio");
  const Dim count = x.size(0) * x.size(2) * x.size(3);
  // The axes are [box, row, column, tap along the rows, tap along the columns].
  const auto column = [&](int index) { return spread(slice(boxes, 1, index, 1), 0, 5); };
  Value pixels = check_index(column(0), x.size(0), false, "box's image") * (x.size(2) * x.size(3));
  Value weights = scalar(graph, x.dtype(), 1.0);
  for (int axis = 0; axis < 2; ++axis) {
    const Dim bins = call.dim(axis == 0 ? "pooled_height" : "pooled_width");
    const Dim size = x.size(axis + 2);
    const auto edge = [&](int index) { return column(index) * call.real("spatial_scale") - (aligned ? 0.5 : 0); };
    const Value start = edge(2 - axis);
    const Value bin = (aligned ? edge(4 - axis) - start : maximum(edge(4 - axis) - start, 1)) / bins;
    const Value samples = ratio > 0 ? scalar(graph, x.dtype(), Dim(ratio)) : -detached_floor(-bin);
    const Dim most =
        ratio > 0 ? Dim(ratio) : measure(reduce(Op::Max, pad(flatten(samples), {0}, {1}, 1), {0}), {"samples"});
    const Value taps = spread(iota(graph, 2 * most), axis + 3, 5);
    const Value sample = cast(taps / 2, x.dtype());
    const Value is_second = binary(Op::Rem, taps, 2) > 0;
    const Value at = start + cast(spread(iota(graph, bins), axis + 1, 5), x.dtype()) * bin +
                     (sample + 0.5) * bin / maximum(samples, 1);
    const Value counts = (sample < samples) & (at >= -1) & (at <= size);
    const Value held = where(counts, padded_coordinate(at, scalar(graph, x.dtype(), size), "border", false), 0);
    const Value below = detached_floor(held);
    const Value place = cast(minimum(where(is_second, below + 1, below), size - 1), DType::Int64);
    pixels = pixels + where(counts, place * (axis == 0 ? x.size(3) : 1), -count - 1);
    weights = weights * (where(is_second, held - below, 1 - (held - below)) / maximum(samples, 1));
  }
  const Shape entries{product(pixels.shape().without_last(2)), product(pixels.shape().without_first(3))};
  const SparseProduct sums{reshape(permute(x, {0, 2, 3, 1}), {count, x.size(1)}), reshape(pixels, entries),
                           std::nullopt, reshape(weights, entries)};
  return permute(reshape(sums.add_node(entries[0]), {boxes.size(0), pixels.size(1), pixels.size(2), x.size(1)}),
                 {0, 3, 1, 2});
}

// Samples to [image and group of offsets, channel, tap, row, column], and then is a matrix product for each group.
Results deformable_convolution(const AtenCall& call) {
  Graph& graph = call.graph();
  const Value x = call.self();
  const Value weights = call.tensor("weight");
  const Shape result = call.result_type().shape;
  const Dim sets = call.dim("offset_groups");
  const Dim groups = call.dim("groups");
  const Dim images = x.size(0) * sets;
  const Dim taps = weights.size(2) * weights.size(3);
  const Value offsets = reshape(call.tensor("offset"), {images, taps, 2, result[2], result[3]});
  std::vector<Value> coordinates;
  for (int axis : {1, 0}) {
    const auto setting = [&](std::string_view rows, std::string_view columns) {
      return call.dim(axis == 0 ? rows : columns);
    };
    const Value tap = binary(axis == 0 ? Op::Div : Op::Rem, iota(graph, taps), weights.size(3));
    const Value regular = spread(tap * setting("dilation_h", "dilation_w") - setting("pad_h", "pad_w"), 1, 4) +
                          spread(iota(graph, result[axis + 2]) * setting("stride_h", "stride_w"), axis + 2, 4);
    coordinates.push_back(unsqueeze(cast(regular, x.dtype()) + squeeze(slice(offsets, 2, axis, 1), {2}), -1));
  }
  const Value split = reshape(x, {images, floor_divide(x.size(1), sets), x.size(2), x.size(3)});
  Value samples = samples_of(split, concat(coordinates, -1), "linear");
  const Value mask = call.tensor("mask");
  if (call.flag_or("use_mask", false)) samples = samples * reshape(mask, {images, 1, samples.size(2)});
  const Dim depth = weights.size(1) * taps;
  const Value columns = reshape(samples, {x.size(0), groups, depth, result[2] * result[3]});
  const Value products = matmul(reshape(weights, {groups, floor_divide(weights.size(0), groups), depth}), columns);
  return reshape(products, result) + spread(call.tensor("bias"), 1, 4);
}

// The windows over the last two axes of an image, once those are padded.
struct Patches {
  Shape margins;
  Shape padded;
  Attributes attributes;
};

Patches patches_of(const AtenCall& call, const Shape& image) {
  const auto setting = [&](std::string_view name) { return to_shape(call.per_axis(name, 2, 1)); };
  Patches patches{Shape(image.without_last(2).size(), 0)};
  Shape counts;
  for (size_t axis = 0; axis < 2; ++axis) {
    const Dim size = image[image.size() - 2 + axis] + 2 * setting("padding")[axis];
    const Dim span = setting("dilation")[axis] * (setting("kernel_size")[axis] - 1) + 1;
    patches.margins.push_back(setting("padding")[axis]);
    patches.padded.push_back(size);
    counts.push_back(floor_divide(size - span, setting("stride")[axis]) + 1);
  }
  patches.attributes = window_attributes(setting("kernel_size"), counts, setting("stride"), setting("dilation"));
  return patches;
}

Results unfold_patches(const AtenCall& call) {
  const Patches patches = patches_of(call, call.self().shape());
  const Value padded = pad(call.self(), patches.margins, patches.margins, 0);
  return reshape(call.graph().add(Op::Unfold, {padded}, patches.attributes), call.result_type().shape);
}

Results fold_patches(const AtenCall& call) {
  const Shape shape = call.result_type().shape;
  const Patches patches = patches_of(call, shape);
  Shape windows = shape.without_last(2);
  for (const char* name : {"kernel", "count"})
    std::ranges::copy(patches.attributes.dims(name), std::back_inserter(windows));
  Value image =
      call.graph().add(Op::Fold, {reshape(call.self(), windows)}, patches.attributes.with("size", patches.padded));
  for (int axis : {image.axis(-2), image.axis(-1)}) image = slice(image, axis, patches.margins[axis], shape[axis]);
  return image;
}

template <size_t kRank>
Results max_unpool(const AtenCall& call) {
  call.ignore({"output_size", "stride", "padding"});
  const Shape shape = call.result_type().shape;
  const Dim planes = product(shape.without_last(kRank));
  const Dim pixels = product(shape.without_first(shape.size() - kRank));
  const Shape pooled{planes, product(call.self().shape().without_first(shape.size() - kRank))};
  const Value indices = check_index(reshape(call.tensor("indices"), pooled), pixels, false, "unpooling index");
  return reshape(
      scatter(full(call.graph(), {call.dtype(), {planes, pixels}}, 0), indices, reshape(call.self(), pooled), 1, false),
      shape);
}

constexpr ImportRule kSamplingRules[] = {
    in_float32("grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample),
    in_float32("torchvision::roi_align", roi_align),
    in_float32("torchvision::deform_conv2d", deformable_convolution),
    {"im2col", unfold_patches},
    {"col2im", fold_patches},
    {"max_unpool2d", max_unpool<2>},
    {"max_unpool3d", max_unpool<3>},
};

}  // namespace

Rules sampling_rules() { return kSamplingRules; }

}  // namespace kiln::aten
