// Operators that create tensors, or assemble them from the pieces of others.
#include <algorithm>

#include "import/rules.h"
#include "ir/quantized.h"

namespace kiln::aten {
namespace {

// Whatever tensor was given only lends its shape. Uninitialised memory may hold anything, so it holds zeros.
template <int kValue>
Results filled(const AtenCall& call) {
  call.ignore({"self", "stride", "physical_layout"});
  const std::string_view name = call.has("fill_value") ? "fill_value" : (call.has("value") ? "value" : "s");
  return broadcast(call.operand_or(name, call.dtype(), kValue), call.result_type().shape);
}

Results arange(const AtenCall& call) {
  call.ignore({"end"});
  const DType exact = is_floating(call.dtype()) ? DType::Float64 : DType::Int64;
  const Value counts = cast(iota(call.graph(), call.result_type().shape.at(0)), exact);
  return cast(call.operand_or("start", exact, 0) + counts * call.operand_or("step", exact, 1), call.dtype());
}

// Each half counts from its own end, so both ends are exact.
Results evenly_spaced(const AtenCall& call) {
  const DType exact = is_floating(call.dtype()) ? DType::Float64 : DType::Int64;
  const Value start = cast(call.operand("start", exact), DType::Float64);
  const Value end = cast(call.operand("end", exact), DType::Float64);
  const Dim count = call.dim("steps");
  const Value at = cast(iota(call.graph(), count), DType::Float64);
  const Value step = (end - start) / max(count - 1, 1);
  return cast(where(at < max(floor_divide(count, 2), 1), start + step * at, end - step * ((count - 1) - at)),
              call.dtype());
}

Results identity_matrix(const AtenCall& call) {
  call.ignore({"n", "m"});
  const Shape shape = call.result_type().shape;
  return cast(equal(unsqueeze(iota(call.graph(), shape.at(0)), 1), iota(call.graph(), shape.at(1))), call.dtype());
}

template <bool kUpper>
Results triangle(const AtenCall& call) {
  const Value x = call.self();
  const Value offsets = iota(x.graph(), x.size(-1)) - unsqueeze(iota(x.graph(), x.size(-2)), 1);
  const Value diagonal = call.operand_or("diagonal", DType::Int64, 0);
  return where(kUpper ? offsets >= diagonal : offsets <= diagonal, x, 0);
}

Results concatenate(const AtenCall& call) {
  const int64_t axis = call.integer_or("dim", 0);
  std::vector<Value> parts = call.tensors("tensors");
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });  // these go with any shape
  for (Value& part : parts) part = cast(part, call.dtype());
  return parts.empty() ? full(call.graph(), call.result_type(), 0) : concat(parts, axis);
}

Results stack(const AtenCall& call) {
  const int64_t axis = call.integer_or("dim", 0);
  std::vector<Value> parts = call.tensors("tensors");
  for (Value& part : parts) part = unsqueeze(cast(part, call.dtype()), axis);
  return concat(parts, axis);
}

Results repeat(const AtenCall& call) {
  Shape counts = call.dims(call.has("repeats") ? "repeats" : "dims");
  Shape shape = call.self().shape();
  const size_t rank = std::max(counts.size(), shape.size());
  counts.insert(counts.begin(), rank - counts.size(), 1);
  shape.insert(shape.begin(), rank - shape.size(), 1);
  Shape single;
  Shape tiled;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (counts[axis] != 1) {
      single.emplace_back(1);
      tiled.push_back(counts[axis]);
    }
    single.push_back(shape[axis]);
    tiled.push_back(shape[axis]);
  }
  return reshape(broadcast(reshape(call.self(), single), tiled), call.result_type().shape);
}

Results repeat_each(const AtenCall& call) {
  const Value x = call.has("dim") ? call.self() : flatten(call.self());
  const int axis = x.axis(call.integer_or("dim", 0));
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis + 1, call.dim("repeats"));
  return reshape(broadcast(unsqueeze(x, axis + 1), shape), call.result_type().shape);
}

Results flip(const AtenCall& call) {
  Value x = call.self();
  for (int64_t axis : call.integers("dims")) x = x.rank() == 0 ? x : along(Op::Flip, x, axis);
  return x;
}

Results roll(const AtenCall& call) {
  const Shape shifts = call.dims("shifts");
  const Sizes axes = call.integers("dims");
  Value x = axes.empty() ? flatten(call.self()) : call.self();
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int64_t axis = axes.empty() ? 0 : axes.at(i);
    const Dim size = x.size(axis);
    const Dim moved = Dim::apply(Dim::Function::Modulo, shifts[i], max(size, 1));
    x = concat({slice(x, axis, size - moved, moved), slice(x, axis, 0, size - moved)}, axis);
  }
  return reshape(x, call.self().shape());
}

// The amounts come in pairs, last axis first. A negative one crops.
Value padded(const AtenCall& call, const Shape& amounts, std::string_view mode) {
  Value x = call.self();
  const Value filler = call.operand_or("value", x.dtype(), 0);
  Shape before(x.rank(), 0);
  Shape after(x.rank(), 0);
  for (int64_t pair = 0; pair < std::ssize(amounts) / 2; ++pair) {
    const int axis = x.axis(-1 - pair);
    const Dim& left = amounts[2 * pair];
    const Dim& right = amounts[2 * pair + 1];
    const bool crops_first = mode == "constant" || mode == "circular";
    if (crops_first) x = slice(x, axis, max(-left, 0), x.size(axis) + min(left, 0) + min(right, 0));
    before[axis] = crops_first ? max(left, 0) : left;
    after[axis] = crops_first ? max(right, 0) : right;
  }
  if (mode == "constant") return pad(x, before, after, filler);
  return x.graph().add(Op::EdgePad, {x}, {{"mode", std::string(mode)}, {"before", before}, {"after", after}});
}

// Splits the last three axes into `parts`, reorders those, and joins them as PyTorch recorded.
Value reorder_image(const AtenCall& call, const Shape& parts, const Sizes& order) {
  const Value x = call.self();
  const int leading = x.axis(-3);
  Shape shape(x.shape().begin(), x.shape().begin() + leading);
  shape.insert(shape.end(), parts.begin(), parts.end());
  Sizes axes = axis_range(0, leading);
  for (int64_t axis : order) axes.push_back(leading + axis);
  return reshape(permute(reshape(x, shape), axes), call.result_type().shape);
}

Results pixel_shuffle(const AtenCall& call) {
  const Value x = call.self();
  const Dim factor = call.dim("upscale_factor");
  return reorder_image(call, {floor_divide(x.size(-3), factor * factor), factor, factor, x.size(-2), x.size(-1)},
                       {0, 3, 1, 4, 2});
}

Results pixel_unshuffle(const AtenCall& call) {
  const Value x = call.self();
  const Dim factor = call.dim("downscale_factor");
  return reorder_image(call,
                       {x.size(-3), floor_divide(x.size(-2), factor), factor, floor_divide(x.size(-1), factor), factor},
                       {0, 2, 4, 1, 3});
}

constexpr ImportRule kCreationRules[] = {
    {"zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided new_empty_strided "
     "empty_permuted full full_like new_full "
     "fill.Scalar fill.Tensor scalar_tensor",
     filled<0>},
    {"ones ones_like new_ones", filled<1>},
    {"copy",
     [](const AtenCall& call) -> Results {
       const Value source =
           call.is_tensor("src") ? convert(call.tensor("src"), call.dtype()) : call.operand("src", call.dtype());
       return broadcast(source, call.self().shape());
     }},
    {"arange arange.start arange.start_step", arange},
    {"kiln::widen",
     [](const AtenCall& call) -> Results { return dequantize(call.self(), format_of(call.self().dtype())); }},
    {"kiln::all_reduce", [](const AtenCall& call) -> Results { return unary(Op::AllReduce, call.self()); }},
    {"linspace", evenly_spaced},
    {"eye eye.m", identity_matrix},
    {"tril", triangle<false>},
    {"triu", triangle<true>},
    {"cat concat concatenate", concatenate},
    {"stack", stack},
    {"repeat tile", repeat},
    {"repeat_interleave.self_int", repeat_each},
    {"flip", flip},
    {"roll", roll},
    {"pad constant_pad_nd",
     [](const AtenCall& call) -> Results { return padded(call, call.dims("pad"), call.text_or("mode", "constant")); }},
    {"reflection_pad1d reflection_pad2d reflection_pad3d",
     [](const AtenCall& call) -> Results { return padded(call, call.dims("padding"), "reflect"); }},
    {"replication_pad1d replication_pad2d replication_pad3d",
     [](const AtenCall& call) -> Results { return padded(call, call.dims("padding"), "replicate"); }},
    {"pixel_shuffle", pixel_shuffle},
    {"pixel_unshuffle", pixel_unshuffle},
};

}  // namespace

Rules creation_rules() { return kCreationRules; }

}  // namespace kiln::aten
