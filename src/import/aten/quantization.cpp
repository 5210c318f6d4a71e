// The operators that PT2E and torchao leave in a converted model.
#include "import/aten/quantization.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "ir/quantized.h"

namespace kiln::aten {
namespace {

std::optional<Format> format_held_as(DType dtype) {
  const bool has_one = dtype == DType::Int8 || dtype == DType::UInt8 || dtype == DType::Int16;
  return has_one ? std::optional(format_of(dtype)) : std::nullopt;
}

Value beneath_copies(Value x) {
  while (x.op() == Op::Reshape || x.op() == Op::Cast || x.op() == Op::Detach) x = x.operand(0);
  return x;
}

// Whether `choose_qparams` found this scale from `x` itself, for each row or all of them, and for these integers.
bool spans(const QuantizationGrid& grid, Value x) {
  const Value scale = beneath_copies(grid.scale);
  // As reals, since bounds that were left out are infinite.
  const std::array claim{static_cast<double>(beneath_copies(x).id()), grid.min, grid.max};
  const auto as_real = [](int64_t number) { return static_cast<double>(number); };
  return scale.attributes().has("spans") &&
         std::ranges::equal(scale.attributes().integers("spans"), claim, {}, as_real);
}

Value shaped(Value parameter, const Shape& shape) {
  parameter = cast(parameter, DType::Float32);
  if (const std::optional<double> value = uniform_value(parameter))
    return scalar(parameter.graph(), DType::Float32, *value);
  return reshape(parameter, product(parameter.shape()) == 1 ? Shape() : shape);
}

QuantizationGrid grid_of(const AtenCall& call, Value scales, std::optional<Value> zero_points, const Shape& shape) {
  const bool has_zeros = zero_points && product(zero_points->shape()) != 0 && uniform_value(*zero_points) != 0;
  return {shaped(scales, shape), has_zeros ? shaped(*zero_points, shape) : scalar(call.graph(), DType::Float32, 0.0),
          call.real_or("quant_min", -HUGE_VAL), call.real_or("quant_max", HUGE_VAL)};
}

Shape one_for_each_row(Value x) {
  Shape shape = x.shape();
  shape.back() = 1;
  return shape;
}

Shape one_for_each_block(const AtenCall& call, Value x) {
  Shape shape = call.dims("block_size");
  require<ShapeError>(std::ssize(shape) == x.rank(), "its blocks are {}, but its input is {}", shape, x.type());
  for (int axis = 0; axis < x.rank(); ++axis)
    shape[axis] = shape[axis] == x.size(axis) ? Dim(1) : floor_divide(x.size(axis), shape[axis]);
  return shape;
}

QuantizationGrid by_tensor(const AtenCall& call, Value /*x*/) { return grid_by_tensor(call); }

QuantizationGrid by_channel(const AtenCall& call, Value x) {
  return grid_by_channel(call, x, call.tensor("scales"), call.optional_tensor("zero_points"));
}

QuantizationGrid by_token(const AtenCall& call, Value x) {
  return grid_of(call, call.tensor("scales"), call.tensor("zero_points"), one_for_each_row(x));
}

QuantizationGrid by_group(const AtenCall& call, Value x) {
  const int64_t size = call.integer_or("group_size", 128);
  require<ShapeError>(size > 0, "its groups are empty");
  Shape shape = x.shape();
  shape.back() = std::max<int64_t>(x.size(-1).constant() / size, 1);
  return grid_of(call, call.tensor("scales"), call.optional_tensor("zero_points"), shape);
}

QuantizationGrid by_block(const AtenCall& call, Value x) {
  return grid_of(call, call.tensor("scale"), call.optional_tensor("zero_point"), one_for_each_block(call, x));
}

using GridReader = QuantizationGrid (*)(const AtenCall&, Value);

template <GridReader kGrid>
Results to_numbers(const AtenCall& call) {
  call.ignore({"output_dtype"});
  return kGrid(call, call.self()).numbers(call.self(), call.dtype());
}

// These add the zero point before they round, which matters if it has a fraction.
template <GridReader kGrid>
Results to_numbers_after_shift(const AtenCall& call) {
  Value x = call.self();
  QuantizationGrid grid = kGrid(call, x);
  if (is_floating(call.tensor("zero_points").dtype()) && uniform_value(grid.zero_point) != 0) {
    const Value whole = unary(Op::Round, grid.zero_point);
    x = x + beside(x, (grid.zero_point - whole) * grid.scale);
    grid.zero_point = whole;
  }
  return grid.numbers(x, call.dtype());
}

template <GridReader kGrid>
Results to_reals(const AtenCall& call) {
  call.ignore({"out_dtype", "output_dtype", "input_dtype"});
  return cast(kGrid(call, call.self()).reals(call.self()), call.dtype());
}

// The least and greatest of each block, with zero among them.
struct Extremes {
  Value x;
  Value least;
  Value most;
  bool has_whole_rows;

  Extremes(Value input, const Shape& blocks) : x(detach(input)), has_whole_rows(blocks.empty() || blocks.back() == 1) {
    Shape split;
    Sizes axes;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (blocks[axis] != 1) split.push_back(blocks[axis]);
      if (blocks[axis] == x.size(axis)) continue;
      axes.push_back(std::ssize(split));
      split.push_back(floor_divide(x.size(axis), blocks[axis]));
    }
    least = minimum(reshape(reduce(Op::Min, reshape(x, split), axes), blocks), 0);
    most = maximum(reshape(reduce(Op::Max, reshape(x, split), axes), blocks), 0);
  }

  Value magnitude() const { return maximum(-least, most); }

  // At least `epsilon`, and marked for `spans`.
  Value scale(Value step, double epsilon, double min, double max) const {
    require<UnsupportedError>(std::abs(min) <= 0x1p53 && std::abs(max) <= 0x1p53, "its range is {} to {}", min, max);
    const Sizes claim{beneath_copies(x).id(), static_cast<int64_t>(min), static_cast<int64_t>(max)};
    return x.graph().add(Op::Maximum, {step, scalar(x.graph(), step.dtype(), epsilon)},
                         has_whole_rows ? Attributes{{"spans", claim}} : Attributes());
  }
};

Results as_results(const AtenCall& call, Value scale, const Operand& zero_point) {
  if (zero_point.value() != nullptr) return {as_recorded(call, scale), as_recorded(call, *zero_point.value(), 1)};
  return {as_recorded(call, scale),
          full(call.graph(), call.result_type(1), uniform_value(zero_point.beside(scale)).value())};
}

Results affine_parameters(const AtenCall& call, const Extremes& seen, double epsilon, double min, double max) {
  const Value scale = seen.scale((seen.most - seen.least) / (max - min), epsilon, min, max);
  return as_results(call, scale, clamp(min - unary(Op::Round, seen.least / scale), min, max));
}

Extremes extremes_of_tensor(const AtenCall& call) { return {call.self(), Shape(call.self().rank(), 1)}; }

Results choose_by_tensor(const AtenCall& call) {
  return affine_parameters(call, extremes_of_tensor(call), call.real("eps"), call.real("quant_min"),
                           call.real("quant_max"));
}

Results choose_symmetric_by_tensor(const AtenCall& call) {
  const Extremes seen = extremes_of_tensor(call);
  const double min = call.real("quant_min");
  const double max = call.real("quant_max");
  require<UnsupportedError>(min < 0 || max == 255, "its range is {} to {}", min, max);
  return as_results(call, seen.scale(seen.magnitude() / ((max - min) / 2), call.real("eps"), min, max),
                    min < 0 ? 0.0 : 128.0);
}

Results choose_symmetric_by_token(const AtenCall& call) {
  const Extremes seen(call.self(), one_for_each_row(call.self()));
  return as_results(call, seen.scale(seen.magnitude() / 127.0, 1e-5 / 127, -128, 127), 0.0);
}

Results choose_by_token(const AtenCall& call) {
  const Extremes seen(call.self(), one_for_each_row(call.self()));
  const Value scale = seen.scale((seen.most - seen.least) / 255.0, FLT_EPSILON, -128, 127);
  const Value low = seen.least / scale;
  const Value high = seen.most / scale;
  const Value zero_point = where((low - 128.0) + (high + 127.0) > 0.0, -128.0 - low, 127.0 - high);
  return as_results(call, scale, unary(Op::Round, clamp(zero_point, -128, 127)));
}

Results choose_by_block(const AtenCall& call) {
  call.ignore({"target_dtype", "scale_dtype", "zero_point_dtype", "keepdim"});
  const Extremes seen(call.self(), one_for_each_block(call, call.self()));
  const double min = call.real("quant_min");
  const double max = call.real("quant_max");
  const double epsilon = call.real_or("eps", FLT_MIN);
  const std::string mapping = call.text_or("mapping_type", "");
  if (mapping == "ASYMMETRIC") return affine_parameters(call, seen, epsilon, min, max);
  require<UnsupportedError>(mapping == "SYMMETRIC" || mapping == "SYMMETRIC_NO_CLIPPING_ERR", "its mapping is '{}'",
                            mapping);
  const Value step =
      mapping == "SYMMETRIC" ? seen.magnitude() / ((max - min) / 2) : maximum(seen.least / min, seen.most / max);
  return as_results(call, seen.scale(step, epsilon, min, max), std::trunc((max + min + 1) / 2));
}

Results integer_product(const AtenCall& call) {
  return matmul(cast(call.self(), DType::Int32), cast(call.tensor("mat2"), DType::Int32));
}

Results product_with_bytes(const AtenCall& call) {
  const Value scales = unsqueeze(call.tensor("scales"), 1);
  return matmul(call.self(), transpose(dequantize(call.tensor("mat2"), Format::Int8, scales)));
}

// `_weight_int4pack_mm_for_cpu`, whose layout depends on the CPU, once capture has put its weights in Kiln's.
Results product_with_nibbles(const AtenCall& call) {
  call.ignore({"qGroupSize"});
  const auto part = [&](int64_t index) {
    return transpose(squeeze(slice(call.tensor("qScaleAndZeros"), 2, index, 1), {2}));
  };
  // A group of equal weights has no scale, and then the offset alone matters.
  const Value scales = where(equal(part(0), 0), 1e-30, part(0));
  return matmul(call.self(), transpose(dequantize(call.tensor("mat2"), Format::Int4, scales, -part(1) / scales)));
}

Results converted(const AtenCall& call) { return convert(call.self(), call.dtype()); }

constexpr ImportRule kQuantizationRules[] = {
    in_float32("quantized_decomposed::quantize_per_tensor quantized_decomposed::quantize_per_tensor.tensor",
               to_numbers<by_tensor>),
    in_float32("quantized_decomposed::dequantize_per_tensor quantized_decomposed::dequantize_per_tensor.tensor",
               to_reals<by_tensor>),
    in_float32("quantized_decomposed::quantize_per_channel", to_numbers<by_channel>),
    in_float32("quantized_decomposed::dequantize_per_channel", to_reals<by_channel>),
    in_float32("quantized_decomposed::quantize_per_token", to_numbers_after_shift<by_token>),
    in_float32("quantized_decomposed::dequantize_per_token", to_reals<by_token>),
    in_float32("quantized_decomposed::quantize_per_channel_group", to_numbers_after_shift<by_group>),
    in_float32("quantized_decomposed::dequantize_per_channel_group", to_reals<by_group>),
    in_float32("torchao::quantize_affine", to_numbers<by_block>),
    in_float32("torchao::dequantize_affine", to_reals<by_block>),
    in_float32("quantized_decomposed::choose_qparams.tensor", choose_by_tensor),
    in_float32("quantized_decomposed::choose_qparams_symmetric.tensor", choose_symmetric_by_tensor),
    in_float32("quantized_decomposed::choose_qparams_per_token", choose_symmetric_by_token),
    in_float32("quantized_decomposed::choose_qparams_per_token_asymmetric "
               "quantized_decomposed::_choose_qparams_per_token_asymmetric_impl",
               choose_by_token),
    in_float32("torchao::choose_qparams_affine", choose_by_block),
    {"quantized_decomposed::convert_element_type.no_fuse", converted},
    {"_int_mm", integer_product},
    in_float32("_weight_int8pack_mm", product_with_bytes),
    in_float32("kiln::int4_mm", product_with_nibbles),
};

}  // namespace

Value QuantizationGrid::numbers(Value x, DType dtype) const {
  require<UnsupportedError>(!is_floating(dtype), "it rounds to {}, which is no integer", dtype);
  x = cast(x, DType::Float32);
  const std::optional<Format> format = format_held_as(dtype);
  if (!format) {
    const Value whole = unary(Op::Round, x * (1.0 / beside(x, scale))) + beside(x, zero_point);
    return cast(clamp(cast(whole, DType::Float64), std::max(min, -0x1p31), std::min(max, 0x1p31 - 1)), dtype);
  }
  const FormatInfo row = info(*format);
  const bool is_dynamic = row.bits == 8 && max - min >= 254 && spans(*this, x);
  // Rounding keeps order, so a narrower range than the format's can be imposed beforehand.
  if (min > row.min || max < row.max) {
    const std::array ends{std::max<double>(min, row.min), std::min<double>(max, row.max)};
    const std::optional<double> step = uniform_value(scale);
    const std::optional<double> zero = uniform_value(zero_point);
    if (step > 0 && zero) {
      x = clamp(x, (ends[0] - *zero) * *step, (ends[1] - *zero) * *step);
    } else {
      const Value first = (ends[0] - zero_point) * scale;
      const Value last = (ends[1] - zero_point) * scale;
      x = minimum(maximum(x, beside(x, minimum(first, last))), beside(x, maximum(first, last)));
    }
  }
  const Attributes attributes{{"format", std::string(row.name)}};
  return x.graph().add(Op::Quantize, {x, scale, zero_point},
                       is_dynamic ? attributes.with("dynamic", flag(true)) : attributes);
}

Value QuantizationGrid::reals(Value numbers) const {
  const std::optional<Format> format = format_held_as(numbers.dtype());
  if (!format) return scaled_back(cast(numbers, DType::Float32), std::array{scale, zero_point});
  return dequantize(numbers, *format, scale, zero_point);
}

QuantizationGrid grid_by_tensor(const AtenCall& call) {
  return grid_of(call, call.operand("scale", DType::Float32), call.operand("zero_point", DType::Float32), {});
}

QuantizationGrid grid_by_channel(const AtenCall& call, Value x, Value scales, std::optional<Value> zero_points) {
  Shape shape(x.rank(), 1);
  const int axis = x.axis(call.integer(call.has("ch_axis") ? "ch_axis" : "axis"));
  shape[axis] = x.size(axis);
  return grid_of(call, scales, zero_points, shape);
}

Rules quantization_rules() { return kQuantizationRules; }

}  // namespace kiln::aten
