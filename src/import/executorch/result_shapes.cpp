#include <algorithm>

#include "import/executorch/calls.h"

namespace kiln::pte {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// The step may be negative, and any of the numbers a float.
Dim arange_length(const KernelCall& call) {
  const Dim span = call.has("start") ? call.number("end") - call.number("start") : call.number("end");
  const Dim step = call.has("step") ? call.number("step") : 1;
  if (!span.is_real() && step.is_constant()) {
    return step.constant() < 0 ? ceil_divide(-span, -step) : ceil_divide(span, step);
  }
  return Dim::apply(Dim::Function::Ceil, Dim::apply(Dim::Function::RealDivide, span, step));
}

Shape reduced_shape(const KernelCall& call, kiln::Value x) {
  Sizes axes;
  for (const Dim& axis : call.has("dim") && x.rank() > 0 ? call.numbers("dim") : Shape()) {
    axes.push_back(x.axis(axis.constant()));
  }
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool is_reduced = axes.empty() || std::ranges::count(axes, axis) > 0;
    if (!is_reduced || call.number("keepdim") != 0) shape.push_back(is_reduced ? 1 : x.size(axis));
  }
  return shape;
}

// `sizes` may have more axes than `x`, and each meets the size that lines up with it from the end.
Shape lined_up(Shape sizes, kiln::Value x, Dim (*combine)(const Dim& given, const Dim& own)) {
  require<ShapeError>(std::ssize(sizes) >= x.rank(), "{} has too few sizes for {}", sizes, x.type());
  for (int back = 1; back <= x.rank(); ++back) *(sizes.end() - back) = combine(*(sizes.end() - back), x.size(-back));
  return sizes;
}

Shape resized_shape(const KernelCall& call, kiln::Value x) {
  Shape shape = x.shape();
  const Shape sizes = call.has("output_size") ? call.numbers("output_size") : Shape();
  for (int axis = 0; axis < 2; ++axis) {
    Dim& size = shape[x.axis(axis - 2)];
    if (!sizes.empty()) {
      size = sizes.at(axis);
      continue;
    }
    const double scale = std::get<std::vector<double>>(call.machine.method().values[call.id("scale_factors")]).at(axis);
    size = Dim::apply(Dim::Function::Trunc, Dim::apply(Dim::Function::RealMultiply, size, Dim::real(scale)));
  }
  return shape;
}

Shape transposed_convolution_shape(const KernelCall& call, kiln::Value x) {
  const kiln::Value weights = call.tensor("weight");
  Shape shape{x.size(0), weights.size(1) * call.number("groups")};
  for (size_t axis = 0; axis + 2 < x.shape().size(); ++axis) {
    const auto setting = [&](std::string_view name) {
      const Shape all = call.numbers(name);
      return all.at(std::min(axis, all.size() - 1));
    };
    shape.push_back((x.shape()[axis + 2] - 1) * setting("stride") - setting("padding") * 2 + setting("output_padding") +
                    (weights.shape().at(axis + 2) - 1) * setting("dilation") + 1);
  }
  return shape;
}

// The shapes that differ from the operand's on the axis `dim`.
std::optional<Shape> shape_along(const KernelCall& call, const std::string& name, kiln::Value x, int64_t index) {
  if (name == "unsqueeze_copy") return unsqueeze(x, call.number("dim").constant()).shape();
  if (name == "squeeze_copy") {
    Sizes axes = evaluate(call.numbers("dim"), {});
    std::erase_if(axes, [&](int64_t axis) { return x.size(axis) != 1; });
    return squeeze(x, axes).shape();
  }
  if (name == "gather") return call.tensor("index").shape();
  if (!is_among(name, {"index_select", "topk", "split_with_sizes_copy", "split_copy"})) return std::nullopt;
  Shape shape = x.shape();
  Dim& size = shape[x.axis(call.number("dim").constant())];
  if (name == "index_select") size = product(call.tensor("index").shape());
  if (name == "topk") size = call.number("k");
  if (name == "split_with_sizes_copy") size = call.numbers("split_sizes").at(index);
  if (name == "split_copy") size = min(call.number("split_size"), size - call.number("split_size") * index);
  return shape;
}

}  // namespace

Shape completed(Shape sizes, int64_t open, kiln::Value x) {
  const auto gap = std::ranges::find(sizes, Dim(open));
  if (gap == sizes.end()) return sizes;
  *gap = 1;
  const Dim whole = product(x.shape());
  const Dim rest = product(sizes);
  require<ShapeError>(rest != 0, "{} leaves more than one size open", sizes);
  const std::optional<Dim> exact = divide_exactly(whole, rest);
  *gap = exact ? *exact : floor_divide(whole, rest);
  return sizes;
}

std::optional<Shape> result_shape(const KernelCall& call, size_t index) {
  const std::string name = call.name();
  if (is_among(name, {"zeros", "ones", "full", "empty", "rand", "randn"})) return call.numbers("size");
  if (name == "arange") return Shape{arange_length(call)};
  if (!call.machine.is_tensor(call.arguments[0])) return std::nullopt;
  const kiln::Value x = call.machine.read(call.arguments[0]);
  if (call.has("keepdim")) return reduced_shape(call, x);
  if (name == "view_copy") return completed(call.numbers("size"), -1, x);
  if (name == "expand_copy") {
    return lined_up(call.numbers("size"), x,
                    [](const Dim& given, const Dim& own) { return given == -1 ? own : given; });
  }
  if (name == "repeat") {
    return lined_up(call.numbers("repeats"), x, [](const Dim& given, const Dim& own) { return given * own; });
  }
  if (name.find("upsample") != std::string::npos || name == "_adaptive_avg_pool2d") return resized_shape(call, x);
  if (name == "convolution" && call.number("transposed") != 0) return transposed_convolution_shape(call, x);
  if (name == "native_layer_norm" && index > 0) {
    Shape shape = x.shape();
    std::fill(shape.begin() + x.axis(-std::ssize(call.numbers("normalized_shape"))), shape.end(), 1);
    return shape;
  }
  if (name == "native_group_norm" && index > 0) return Shape{x.size(0), call.number("group")};
  const bool is_alike = is_among(name, {"full_like", "fill", "copy", "copy_", "cumsum"}) ||
                        (index == 0 && name.find("_norm") != std::string::npos);
  if (is_alike) return x.shape();
  return call.has("dim") ? shape_along(call, name, x, static_cast<int64_t>(index)) : std::nullopt;
}

}  // namespace kiln::pte
