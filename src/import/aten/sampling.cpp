// Operators that read an image at computed positions. Each is lookups of whole pixels, with the channels last.
#include <algorithm>

#include "import/rules.h"
#include "ir/control.h"
#include "ir/expansions.h"

namespace kiln::aten {
namespace {

// One of the positions that a sample reads along one axis. One outside the image reads zero.
struct Tap {
  Value position;
  Value weight;
};

using Taps = std::vector<Tap>;

Value floor_of(Value x) { return detach(unary(Op::Floor, x)); }

Taps linear_taps(Value at) {
  const Value below = floor_of(at);
  return {{below, 1 - (at - below)}, {below + 1, at - below}};
}

Taps cubic_taps(Value at) {
  const Value below = floor_of(at);
  Taps taps;
  for (int offset = -1; offset <= 2; ++offset) {
    const Value distance = offset <= 0 ? at - (below + offset) : (below + offset) - at;
    taps.push_back(
        {below + offset, offset == 0 || offset == 1 ? cubic_near(distance, -0.75) : cubic_far(distance, -0.75)});
  }
  return taps;
}

// The weighted sum over every combination of one tap for each spatial axis. `image` numbers each sample's image.
// The samples' axes come first in the result, and the channels last.
Value blend(Value x, Value image, const std::vector<Taps>& axes) {
  struct Corner {
    Value pixel;
    Value weight;
  };
  // A tap outside the image lands beyond the last pixel, and so reads the one pixel of zeros that is put there.
  Dim stride = product(x.shape().without_first(2));
  const Dim count = x.size(0) * stride;
  std::vector<Corner> corners{{image * stride, scalar(x.graph(), x.dtype(), 1.0)}};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    stride = product(x.shape().without_first(axis + 3));
    std::vector<Corner> extended;
    for (const Tap& tap : axes[axis]) {
      const Value inside = (tap.position >= 0) & (tap.position < x.shape().at(axis + 2));
      const Value offset = where(inside, cast(where(inside, tap.position, 0), DType::Int64) * stride, count);
      for (const Corner& corner : corners) extended.push_back({corner.pixel + offset, corner.weight * tap.weight});
    }
    corners = std::move(extended);
  }
  Sizes order = axis_range(0, x.rank());
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  // Padding the flat form also stores each pixel's channels together, whatever the image's own layout.
  const Value pixels = reshape(pad(flatten(permute(x, order)), {0}, {x.size(1)}, 0), {count + 1, x.size(1)});
  std::optional<Value> total;
  for (const Corner& corner : corners) {
    const Value part = take(pixels, minimum(corner.pixel, count), 0) * unsqueeze(corner.weight, -1);
    total = total ? *total + part : part;
  }
  return *total;
}

Value with_channels_second(Value x) {
  Sizes order = axis_range(0, x.rank());
  std::rotate(order.begin() + x.axis(1), order.end() - 1, order.end());
  return permute(x, order);
}

Value held_within(Value at, const Dim& size) { return where(at <= 0, 0, where(at >= size - 1, size - 1, at)); }

Value reflected(Value at, const Dim& size, bool aligned) {
  const Value span = scalar(at.graph(), at.dtype(), aligned ? max(size - 1, 1) : size);
  const double edge = aligned ? 0 : -0.5;
  const Value distance = abs(at - edge);
  const Value extra = binary(Op::Rem, distance, span);
  return where(equal(binary(Op::Rem, floor_of(distance / span), 2), 0), extra, span - extra) + edge;
}

Results grid_sample(const AtenCall& call) {
  enum Interpolation : uint8_t { Linear, Nearest, Cubic };
  enum Padding : uint8_t { Zeros, Border, Reflection };
  const Value x = widened(call.self());
  const Value grid = widened(call.tensor("grid"));
  const int64_t interpolation = call.integer("interpolation_mode");
  const int64_t padding = call.integer("padding_mode");
  const bool aligned = call.flag_or("align_corners", false);
  std::vector<Taps> axes;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Dim size = x.size(axis);
    const auto padded = [&](Value at) {
      return padding == Zeros ? at : held_within(padding == Reflection ? reflected(at, size, aligned) : at, size);
    };
    const Value unit = squeeze(slice(grid, -1, x.rank() - 1 - axis, 1), {-1}) + 1;
    const Value half = scalar(x.graph(), x.dtype(), aligned ? size - 1 : size) / 2;
    const Value at = aligned ? unit * half : unit * half - 0.5;
    if (interpolation == Cubic) {
      for (Tap& tap : axes.emplace_back(cubic_taps(at))) tap.position = padded(tap.position);
    } else if (interpolation == Nearest) {
      const Value position = unary(Op::Round, padded(at));
      axes.push_back({{position, binary(Op::Overwrite, position, full_like(position, 1))}});  // a gradient of zero
    } else {
      axes.push_back(linear_taps(padded(at)));
    }
  }
  return cast(with_channels_second(blend(x, spread(iota(x.graph(), x.size(0)), 0, x.rank() - 1), axes)), call.dtype());
}

// Samples to [box, row and sample, column and sample]. Where each box has its own number of samples, all take the most
// that any needs, and the extra ones weigh nothing.
Results roi_align(const AtenCall& call) {
  const Value x = widened(call.self());
  const Value boxes = detach(widened(call.tensor("rois")));
  const bool aligned = call.flag_or("aligned", false);
  const int64_t ratio = call.integer("sampling_ratio");
  const auto column = [&](int index) { return spread(slice(boxes, 1, index, 1), 0, 3); };
  std::vector<Taps> axes;
  Shape split{boxes.size(0)};
  for (int axis = 0; axis < 2; ++axis) {
    const Dim bins = call.dim(axis == 0 ? "pooled_height" : "pooled_width");
    const Dim size = x.size(axis + 2);
    const auto edge = [&](int index) { return column(index) * call.real("spatial_scale") - (aligned ? 0.5 : 0); };
    const Value start = edge(2 - axis);
    const Value bin = (aligned ? edge(4 - axis) - start : maximum(edge(4 - axis) - start, 1)) / bins;
    const Value samples = ratio > 0 ? scalar(x.graph(), x.dtype(), Dim(ratio)) : -floor_of(-bin);
    const Dim most =
        ratio > 0 ? Dim(ratio) : measure(reduce(Op::Max, pad(flatten(samples), {0}, {1}, 1), {0}), {"samples"});
    const Value steps = spread(iota(x.graph(), bins * most), axis + 1, 3);
    const Value sample = cast(binary(Op::Rem, steps, max(most, 1)), x.dtype());
    const Value at = start + cast(steps / max(most, 1), x.dtype()) * bin + (sample + 0.5) * bin / maximum(samples, 1);
    split.insert(split.end(), {bins, most});
    const Value counts = (sample < samples) & (at >= -1) & (at <= size);
    for (Tap& tap : axes.emplace_back(linear_taps(held_within(at, size))))
      tap = {where(counts, tap.position, -1), tap.weight / maximum(samples, 1)};
  }
  const Value image = check_index(column(0), x.size(0), false, "box's image");
  split.push_back(x.size(1));
  return cast(with_channels_second(squeeze(sum(reshape(blend(x, image, axes), split), {2, 4}), {2, 4})), call.dtype());
}

// Samples to [image and group of offsets, tap, row, column, channel], and then is a matrix product for each group.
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
  std::vector<Taps> axes;
  for (int axis = 0; axis < 2; ++axis) {
    const auto setting = [&](std::string_view rows, std::string_view columns) {
      return call.dim(axis == 0 ? rows : columns);
    };
    const Value tap = binary(axis == 0 ? Op::Div : Op::Rem, iota(graph, taps), weights.size(3));
    const Value regular = spread(tap * setting("dilation_h", "dilation_w") - setting("pad_h", "pad_w"), 1, 4) +
                          spread(iota(graph, result[axis + 2]) * setting("stride_h", "stride_w"), axis + 2, 4);
    axes.push_back(linear_taps(cast(regular, x.dtype()) + squeeze(slice(offsets, 2, axis, 1), {2})));
  }
  const Value split = reshape(x, {images, floor_divide(x.size(1), sets), x.size(2), x.size(3)});
  Value samples = blend(split, spread(iota(graph, images), 0, 4), axes);
  const Value mask = call.tensor("mask");
  if (call.flag_or("use_mask", false)) samples = samples * reshape(mask, {images, taps, result[2], result[3], 1});
  const Dim depth = weights.size(1) * taps;
  const Value columns = reshape(with_channels_second(samples), {x.size(0), groups, depth, result[2] * result[3]});
  const Value products = matmul(reshape(weights, {groups, floor_divide(weights.size(0), groups), depth}), columns);
  return reshape(products, result) + spread(call.tensor("bias"), 1, 4);
}

// Where each tap of each window lies in a padded, flattened image: [taps, windows].
struct Patches {
  Shape margins;
  Shape padded;
  Value pixels;
};

Patches patches_of(const AtenCall& call, const Shape& image) {
  Graph& graph = call.graph();
  Patches patches{{0, 0}, {}, scalar(graph, DType::Int64, 0.0)};
  for (int axis = 0; axis < 2; ++axis) {
    const auto setting = [&](std::string_view name) { return Dim(call.per_axis(name, 2, 1)[axis]); };
    const Dim size = image[axis] + 2 * setting("padding");
    const Dim windows =
        floor_divide(size - setting("dilation") * (setting("kernel_size") - 1) - 1, setting("stride")) + 1;
    patches.margins.push_back(setting("padding"));
    patches.padded.push_back(size);
    patches.pixels = patches.pixels * size +
                     spread(iota(graph, setting("kernel_size")) * setting("dilation"), axis, 4) +
                     spread(iota(graph, windows) * setting("stride"), axis + 2, 4);
  }
  return patches;
}

Results unfold_patches(const AtenCall& call) {
  const Value x = call.self().rank() == 3 ? unsqueeze(call.self(), 0) : call.self();
  const Patches patches = patches_of(call, {x.size(2), x.size(3)});
  const Value flat =
      reshape(pad(x, patches.margins, patches.margins, 0), {x.size(0), x.size(1), product(patches.padded)});
  return reshape(take(flat, patches.pixels, 2), call.result_type().shape);
}

Results fold_patches(const AtenCall& call) {
  Shape shape = call.result_type().shape;
  if (shape.size() == 3) shape.insert(shape.begin(), 1);
  const Patches patches = patches_of(call, {shape.at(2), shape.at(3)});
  const Value zeros = full(call.graph(), {call.dtype(), {shape[0], shape[1], product(patches.padded)}}, 0);
  Value image = reshape(put(zeros, patches.pixels, call.self(), 2, true),
                        {shape[0], shape[1], patches.padded[0], patches.padded[1]});
  for (int axis : {2, 3}) image = slice(image, axis, patches.margins[axis], shape[axis]);
  return reshape(image, call.result_type().shape);
}

constexpr ImportRule kRules[] = {
    {"grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample},
    {"torchvision::roi_align", roi_align},
    in_float32("torchvision::deform_conv2d", deformable_convolution),
    {"im2col", unfold_patches},
    {"col2im", fold_patches},
};

}  // namespace

Rules sampling_rules() { return kRules; }

}  // namespace kiln::aten
