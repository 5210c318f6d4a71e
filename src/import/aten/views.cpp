#include <algorithm>
#include <utility>

#include "import/rules.h"
#include "ir/strided.h"

namespace kiln::aten {
namespace {

// A position counted from the end when negative, and held within the axis, as Python's slices do it.
Dim slice_bound(const Dim& position, const Dim& size) {
  constexpr double kBeyondAnySize = 1e15;
  if (position.bounds().min > kBeyondAnySize) return size;
  if (position.bounds().max < -kBeyondAnySize) return 0;
  return min(max(position + is_less(position, 0) * size, 0), size);
}

struct Span {
  int64_t axis;
  Dim start;
  Dim size;
  int64_t step;
};

Span sliced_span(const AtenCall& call) {
  const int64_t axis = call.integer_or("dim", 0);
  const Dim extent = call.self().size(axis);
  const Dim start = call.has("start") ? slice_bound(call.dim("start"), extent) : 0;
  const Dim end = call.has("end") ? slice_bound(call.dim("end"), extent) : extent;
  const int64_t step = std::min(call.integer_or("step", 1), kMaxElements);
  return {axis, start, ceil_divide(max(end - start, 0), step), step};
}

Results slice_of(const AtenCall& call) {
  const Span span = sliced_span(call);
  // PyTorch's own form of the size is the one that its other sizes are written in.
  const Dim size = call.knows_result_shape() ? call.result_type().shape.at(call.self().axis(span.axis)) : span.size;
  return slice(call.self(), span.axis, span.start, size, span.step);
}

Results slice_scatter(const AtenCall& call) {
  const Span span = sliced_span(call);
  return update_slice(call.self(), call.operand("src", call.dtype()), span.axis, span.start, span.step);
}

Dim position_in(const AtenCall& call, std::string_view name) {
  return call.dim(name) + is_less(call.dim(name), 0) * call.self().size(call.integer("dim"));
}

// A position from the data is an index, which needs no symbol.
Value checked_position(const AtenCall& call, std::string_view name) {
  return check_index(call.operand(name, DType::Int64), call.self().size(call.integer("dim")), true, "index");
}

Results narrow(const AtenCall& call) {
  const Value x = call.self();
  const int64_t axis = call.integer("dim");
  if (!call.is_from_data("start")) return slice(x, axis, position_in(call, "start"), call.dim("length"));
  const Value start = call.operand("start", DType::Int64);
  const Value positions = where(start < 0, start + x.size(axis), start) + iota(x.graph(), call.dim("length"));
  return take(x, check_index(positions, x.size(axis), false, "position"), axis);
}

Results select(const AtenCall& call) {
  if (call.is_from_data("index")) return take(call.self(), checked_position(call, "index"), call.integer("dim"));
  return squeeze(slice(call.self(), call.integer("dim"), position_in(call, "index"), 1), {call.integer("dim")});
}

Results select_scatter(const AtenCall& call) {
  const int axis = call.self().axis(call.integer("dim"));
  if (call.is_from_data("index"))
    return put(call.self(), checked_position(call, "index"), call.operand("src", call.dtype()), axis, false);
  return update_slice(call.self(), unsqueeze(call.operand("src", call.dtype()), axis), axis,
                      position_in(call, "index"));
}

// The recorded shape settles any -1, so the arguments that led to it need no reading.
Results reshape_as_recorded(const AtenCall& call) {
  call.ignore({"dim", "start_dim", "end_dim", "other"});
  return reshape(call.self(), call.result_type().shape);
}

// A dynamic size that the trace kept would go where it is one, and the result would then have another rank.
Results squeeze_axes(const AtenCall& call) {
  const Value x = call.self();
  const Shape kept = call.result_type().shape;
  Sizes axes = call.has("dim") ? call.integers("dim") : axis_range(0, x.rank());
  if (x.rank() == 0) axes.clear();
  const auto is_one = [&](int64_t axis) { return x.size(axis) == 1; };
  const bool keeps_all_others = x.rank() - std::ranges::count_if(axes, is_one) == std::ssize(kept);
  for (int64_t axis : axes) {
    if (x.size(axis).is_constant()) continue;
    const bool stays = keeps_all_others || std::ranges::count(kept, x.size(axis)) > 0;
    const Dim goes = Dim::apply(Dim::Function::Equal, x.size(axis), 1);
    call.require_on_call(stays ? Dim::apply(Dim::Function::Equal, goes, 0) : goes);
  }
  return reshape(x, kept);
}

Results expand(const AtenCall& call) {
  call.ignore({"other"});
  return broadcast(call.self(), call.result_type().shape);
}

Results broadcast_together(const AtenCall& call) {
  std::vector<Value> values = call.tensors("tensors");
  for (Value& value : values) value = broadcast(value, call.result_type().shape);
  return values;
}

Results split(const AtenCall& call) {
  call.ignore({"split_size", "split_sizes", "chunks", "sections"});
  const Value x = call.self();
  const int axis = x.axis(call.integer_or("dim", 0));
  std::vector<Value> parts;
  Dim start = 0;
  for (size_t i = 0; i < call.result_count(); ++i) {
    parts.push_back(slice(x, axis, start, call.result_type(i).shape.at(axis)));
    start = start + parts.back().size(axis);
  }
  return parts;
}

Results unbind(const AtenCall& call) {
  const int64_t axis = call.integer_or("dim", 0);
  std::vector<Value> parts;
  for (int64_t i = 0; i < static_cast<int64_t>(call.result_count()); ++i)
    parts.push_back(squeeze(slice(call.self(), axis, i, 1), {axis}));
  return parts;
}

Results swap_axes(const AtenCall& call) {
  const int64_t first = call.integer_or("dim0", call.integer_or("axis0", -2));
  const int64_t second = call.integer_or("dim1", call.integer_or("axis1", -1));
  return call.self().rank() < 2 ? call.self() : transpose(call.self(), first, second);
}

Results reverse_axes(const AtenCall& call) {
  const Sizes axes = axis_range(0, call.self().rank());
  return permute(call.self(), {axes.rbegin(), axes.rend()});
}

Results move_axes(const AtenCall& call) {
  const Value x = call.self();
  if (x.rank() == 0) return x;
  const Sizes sources = call.integers("source");
  const Sizes destinations = call.integers("destination");
  Sizes order(x.rank(), -1);
  Sizes rest = axis_range(0, x.rank());
  for (size_t i = 0; i < sources.size(); ++i) {
    order[x.axis(destinations.at(i))] = x.axis(sources[i]);
    std::erase(rest, x.axis(sources[i]));
  }
  size_t next = 0;
  for (int64_t& axis : order) axis = axis < 0 ? rest.at(next++) : axis;
  return permute(x, order);
}

Results diagonal(const AtenCall& call) {
  const Value x = call.self();
  const int64_t offset = call.integer_or("offset", 0);
  const int rows = x.axis(call.integer_or("dim1", 0));
  const int columns = x.axis(call.integer_or("dim2", 1));
  Sizes order = axis_range(0, x.rank());
  std::erase_if(order, [&](int64_t axis) { return axis == rows || axis == columns; });
  order.insert(order.end(), {rows, columns});
  Shape flat = call.result_type().shape;
  const Dim count = std::exchange(flat.at(x.rank() - 2), x.size(rows) * x.size(columns));
  const Dim first = offset >= 0 ? Dim(offset) : x.size(columns) * -Dim(offset);
  return take(reshape(permute(x, order), flat), iota(x.graph(), count) * (x.size(columns) + 1) + first, -1);
}

Results sliding_windows(const AtenCall& call) {
  const Value x = call.self();
  if (x.rank() == 0) return slice(flatten(ignoring(call, {"dimension", "step"})), 0, 0, call.dim("size"));
  const int axis = x.axis(call.integer("dimension"));
  const Value starts = iota(x.graph(), call.result_type().shape.at(axis)) * call.dim("step");
  Sizes order = axis_range(0, x.rank() + 1);
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  return permute(take(x, unsqueeze(starts, 1) + iota(x.graph(), call.dim("size")), axis), order);
}

Dim strided_start(const AtenCall& call, const Dim& own_start) {
  return call.has("storage_offset") ? call.dim("storage_offset") - call.storage_start() : own_start;
}

Value strided_positions(const AtenCall& call, Value storage, const Dim& start) {
  const Shape shape = call.dims("size");
  const Shape strides = call.dims("stride");
  Value positions = scalar(call.graph(), DType::Int64, start);
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    positions =
        positions + spread(iota(call.graph(), shape[axis]) * strides.at(axis), axis, static_cast<int>(shape.size()));
  return check_index(positions, storage.size(0), false, "position in the storage");
}

// Strides that are dense in some order are only a reshape and a permutation.
Results as_strided(const AtenCall& call) {
  const auto [storage, own_start] = call.storage();
  const Shape shape = call.dims("size");
  const Shape strides = call.dims("stride");
  Sizes order = axis_range(0, std::ssize(shape));
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return strides.at(axis).bounds().min; });
  const Shape dense = dense_strides(shape, order);
  Shape stored;
  for (int64_t axis : order) {
    if (shape[axis] != 1 && strides[axis] != dense[axis])
      return take(storage, strided_positions(call, storage, strided_start(call, own_start)), 0);
    stored.push_back(shape[axis]);
  }
  return permute(reshape(slice(storage, 0, strided_start(call, own_start), product(shape)), stored),
                 inverse_order(order));
}

Results as_strided_scatter(const AtenCall& call) {
  const auto [storage, own_start] = call.storage();
  const auto unshaped = [](Value x) {
    while (x.op() == Op::Reshape) x = x.operand(0);
    return x.id();
  };
  require<UnsupportedError>(unshaped(storage) == unshaped(call.self()), "its first argument is not contiguous");
  const Value positions = strided_positions(call, storage, strided_start(call, own_start));
  return reshape(put(storage, positions, call.tensor("src"), 0, false), call.self().shape());
}

// What lies beyond the old elements may be anything, so it is zeros.
Results resize(const AtenCall& call) {
  call.ignore({"the_template"});
  const auto [storage, start] = call.storage();
  const Shape shape = call.result_type().shape;
  const Value enough = pad(storage, {0}, {max(start + product(shape) - storage.size(0), 0)}, 0);
  return reshape(slice(enough, 0, start, product(shape)), shape);
}

Results convert(const AtenCall& call) {
  call.ignore({"other"});
  return kiln::convert(call.self(), call.dtype());
}

using enum Aliasing;

constexpr ImportRule kViewRules[] = {
    {"view _unsafe_view view_as unflatten.int unsqueeze", reshape_as_recorded, Always},
    {"squeeze squeeze.dim squeeze.dims", squeeze_axes, Always},
    {"reshape reshape_as flatten.using_ints ravel", reshape_as_recorded, WhenPossible},
    {"contiguous to.dtype to.dtype_layout to.device to.other type_as", convert, WhenPossible},
    {"clone _to_copy lift_fresh_copy", convert},
    {"alias lift_fresh positive resolve_conj resolve_neg", convert, Always},
    {"detach", [](const AtenCall& call) -> Results { return detach(call.self()); }, Always},
    {"expand expand_as broadcast_to", expand, Always},
    {"broadcast_tensors", broadcast_together, Always},
    {"permute", [](const AtenCall& call) -> Results { return permute(call.self(), call.integers("dims")); }, Always},
    {"transpose.int transpose_ swapaxes swapdims t mT", swap_axes, Always},
    {"numpy_T", reverse_axes, Always},
    {"movedim.int movedim.intlist moveaxis.int moveaxis.intlist", move_axes, Always},
    {"slice.Tensor", slice_of, Always},
    {"select.int", select, Always},
    {"narrow", narrow, Always},
    {"split.Tensor split.sizes split_with_sizes chunk tensor_split.sections", split, Always},
    {"unbind.int", unbind, Always},
    {"diagonal", diagonal, Always},
    {"unfold", sliding_windows, Always},
    {"as_strided", as_strided, OfStorage},
    {"resize resize_as", resize, OfStorage},
    {"as_strided_scatter", as_strided_scatter},
    {"slice_scatter", slice_scatter},
    {"select_scatter", select_scatter},
};

}  // namespace

Rules view_rules() { return kViewRules; }

}  // namespace kiln::aten
