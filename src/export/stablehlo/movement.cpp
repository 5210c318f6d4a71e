// Views, and reads and writes by index.
#include "export/stablehlo/fusion.h"
#include "export/stablehlo/translator.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

// What a write by index makes of the old element and the new, unless it just keeps the new.
std::optional<Op> combination_of(Value write) {
  if (write.op() == Op::ScatterReduce) return op_named(write.attributes().text("reduction"));
  return write.attributes().flag("accumulate") ? std::optional(Op::Add) : std::nullopt;
}

}  // namespace

Slot Translator::updated(Value x, Value values, int64_t axis, Value start) {
  std::vector<Slot> operands(x.rank() + 2, slot(scalar(x.graph(), DType::Int64, 0.0)));
  operands[0] = overwritable(x);
  operands[1] = slot(values);
  operands[axis + 2] = slot(start);
  return function_.apply("stablehlo.dynamic_update_slice", operands, "", held(x.type()));
}

Slot Translator::put_rows(Value x) {
  const std::optional<Op> combination = combination_of(x);
  if (!combination && x.operand(1).size(0) == 1 && is_static(x.shape())) {
    return updated(x.operand(0), x.operand(2), 0, reshape(x.operand(1), {}));
  }
  // IREE would narrow the indices itself, on the stack. It crashes as it fuses a reshape with a scatter.
  require<UnsupportedError>(x.size(0).bounds().min <= INT32_MAX, "IREE cannot write by index among 2^31 places");
  const Value places = cast(unsqueeze(x.operand(1), 1), DType::Int32);
  return function_.apply_generic(
      "stablehlo.scatter", {overwritable(x.operand(0)), apart(places), apart(x.operand(2))},
      message("<{{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {}, inserted_window_dims = [0], "
              "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}> {}",
              axis_range(1, x.rank()), combiner(combination, x.dtype())),
      x.type());
}

Slot Translator::sliced(Value x, Slot source) {
  std::vector<std::string> ranges;
  for (const Dim& size : x.shape()) ranges.push_back(message("0:{}", size));
  const int64_t axis = x.attributes().integer("axis");
  const int64_t step = x.attributes().integer("step");
  const Dim& start = x.attributes().dim("start");
  ranges[axis] = message("{}:{}:{}", start, start + (x.size(axis) - 1) * step + 1, step);
  return function_.apply("stablehlo.slice", {source}, " [" + join(ranges, ", ") + "]", held(x.type()));
}

Slot Translator::taken(Value x, const std::vector<Slot>& operands) {
  const int64_t axis = x.attributes().integer("axis");
  Sizes others = axis_range(0, x.rank());
  std::erase(others, axis);
  Sizes sizes = evaluate(x.shape(), {});
  sizes[axis] = 1;
  return function_.apply_generic(
      "stablehlo.gather", operands,
      message("<{{dimension_numbers = #stablehlo.gather<offset_dims = {}, collapsed_slice_dims = [{}], "
              "start_index_map = [{}], index_vector_dim = 1>, slice_sizes = {}}}>",
              others, axis, axis, array_text(sizes)),
      held(x.type()));
}

Slot Translator::unpacked(Value x) {
  const Slot bytes = barrier(document_.load_constant(function_, constant_contents(x.operand(0)).value()));
  std::string type = tensor_text({DType::Int8, x.shape()});
  type.replace(type.rfind('8'), 1, "4");
  const Slot nibbles = function_.add(
      type, message("flow.tensor.bitcast {} : {} -> {}", Function::name(bytes), function_.type(bytes), type));
  return converted(nibbles, x.type());
}

Slot Translator::rows_of(Value x) {
  const Value table = x.operand(0);
  if (table.dtype() != DType::UInt8 || table.op() != Op::Constant)
    return unfused(moved(x, {whole(table), slot(x.operand(1))}), x.shape());
  // Such a table would be widened whole, to the form in which it is held.
  const Value rows = x.graph().add(Op::Take, {cast(table, DType::Int8), x.operand(1)}, x.attributes());
  const Slot bytes = document_.load_constant(function_, table.attributes().tensor("value"));
  return cast_to(unfused(moved(rows, {bytes, slot(x.operand(1))}), x.shape()), x.type());
}

// The operators that do no arithmetic.
Slot Translator::moved(Value x, const std::vector<Slot>& operands) {
  const Attributes& settings = x.attributes();
  if (!symbols_of(x.node()).empty() || (!operands.empty() && !is_static(x.operand(0).shape()))) {
    const auto written = write_dynamic(function_, x, operands, size_source());
    if (written) return *written;
  }
  const auto apply = [&](std::string_view op, std::string_view rest) {
    return function_.apply(message("stablehlo.{}", op), operands, rest, held(x.type()));
  };
  switch (x.op()) {
    case Op::Iota: return function_.add(tensor_text(x.type()), "stablehlo.iota dim = 0 : " + tensor_text(x.type()));
    case Op::Reshape: return apply("reshape", "");
    case Op::Permute: return apply("transpose", message(", dims = {}", settings.integers("order")));
    case Op::Broadcast:
      return apply("broadcast_in_dim", message(", dims = {}", axis_range(x.rank() - x.operand(0).rank(), x.rank())));
    case Op::Slice: return sliced(x, operands[0]);
    case Op::Concat: return apply("concatenate", message(", dim = {}", settings.integer("axis")));
    case Op::Flip: return apply("reverse", message(", dims = [{}]", settings.integer("axis")));
    case Op::Pad:
      return apply("pad", message(", low = {}, high = {}, interior = {}", settings.dims("before"),
                                  settings.dims("after"), Sizes(x.rank())));
    case Op::Take: return taken(x, operands);
    default: fail<UnsupportedError>("it has no such operator");
  }
}

}  // namespace kiln::stablehlo
