#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "export/executorch/translator.h"
#include "ir/shape_rules.h"
#include "ir/windows.h"

namespace kiln::executorch {
namespace {

// Those that take the node's operands and nothing else.
std::optional<std::string> pointwise_kernel(Op op) {
  switch (op) {
    case Op::Not: return "bitwise_not.out";
    case Op::Rem: return "fmod.Tensor_out";
    case Op::Pow: return "pow.Tensor_Tensor_out";
    case Op::And:
    case Op::Or:
    case Op::Xor: return message("bitwise_{}.Tensor_out", op);
    case Op::Equal: return "eq.Tensor_out";
    case Op::NotEqual: return "ne.Tensor_out";
    case Op::Less: return "lt.Tensor_out";
    case Op::LessEqual: return "le.Tensor_out";
    case Op::Where: return "where.self_out";
    default: break;
  }
  const bool has_same_name = has_trait(op, Trait::Function | Trait::BinaryFunction) || op == Op::Mul;
  return has_same_name ? std::optional(message("{}.out", op)) : std::nullopt;
}

Type reduced(Type type, int64_t axis) {
  type.shape[axis] = 1;
  return type;
}

}  // namespace

std::vector<Value> Translator::unbroadcast_operands(Value x) {
  std::vector<Value> operands = exporting::operands_of(x);
  for (Value& operand : operands) {
    if (operand.op() != Op::Broadcast || x.op() == Op::Concat) continue;
    const Value whole = std::exchange(operand, operand.operand(0));
    Shape shape;
    for (const Value other : operands) shape = broadcast_shapes(shape, other.shape());
    if (shape != x.shape()) operand = whole;
  }
  return operands;
}

std::vector<Slot> Translator::broadcast_operands(Value x) {
  std::vector<Slot> slots;
  for (const Value operand : unbroadcast_operands(x)) slots.push_back(slot(operand));
  return slots;
}

Slot Translator::index_list(Slot indices, int64_t axis) {
  pte::TensorList list{std::vector<int>(axis, none()), true};
  list.ids.push_back(indices);
  return add(list);
}

// Over one axis, the runtime's fast kernel adds in float32 whatever the dtype. Over several it is exact, and slow.
Slot Translator::portable_sum(Value x) {
  const Sizes& axes = x.attributes().integers("axes");
  Type type = x.operand(0).type();
  Slot total = slot(x.operand(0));
  const auto sum_over = [&](const Sizes& some) {
    for (const int64_t axis : some) type.shape[axis] = 1;
    total = call("sum.IntList_out", {total, integers(to_shape(some)), add(true), none()}, type);
  };
  if (x.dtype() == DType::Float32) {
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) sum_over({*axis});
    return total;
  }
  Sizes all = axes;
  all.push_back(type.rank());
  type.shape.emplace_back(1);
  total = view(total, type);
  sum_over(all);
  return view(total, x.type());
}

Slot Translator::portable_pad(Value x) {
  Shape amounts;
  for (int axis = x.rank(); axis-- > 0;) {
    amounts.insert(amounts.end(), {x.attributes().dims("before")[axis], x.attributes().dims("after")[axis]});
  }
  const Tensor fill = exporting::constant_contents(x.operand(1)).value();
  const Slot value =
      is_floating(x.dtype()) ? add(elements_of<double>(fill)[0]) : integer(elements_of<int64_t>(fill)[0]);
  return call("constant_pad_nd.out", {slot(x.operand(0)), integers(amounts), value}, x.type());
}

Slot Translator::portable_convolution(Value x) {
  const Window window = window_of(x.attributes(), 2);
  const auto list = [&](const Sizes& numbers) { return integers(to_shape(numbers)); };
  return call("convolution.out",
              {slot(x.operand(0)), slot(x.operand(1)), none(), list(window.stride), list(window.pad_before),
               list(window.dilation), add(false), list({0, 0}), integer(x.attributes().integer("groups"))},
              x.type());
}

Slot Translator::portable_sort(Value x) {
  const int64_t axis = x.attributes().integer("axis");
  std::vector arguments{slot(x.operand(0)), whole(x.size(axis)), integer(axis), add(x.attributes().flag("descending")),
                        add(true)};
  const std::vector results{tensor(x.operand(0).type()), tensor(x.type())};
  arguments.insert(arguments.end(), {results[0], results[1], add(pte::TensorList{results})});
  add_step({.kind = Step::Kind::Kernel, .kernel = "aten::topk.values", .arguments = arguments, .results = results});
  return results[1];
}

Slot Translator::portable(Value x) {
  const Op op = x.op();
  const Attributes& attributes = x.attributes();
  const auto operand = [&](size_t index) { return slot(x.operand(index)); };
  const auto axis = [&] { return integer(attributes.integer("axis")); };
  const auto list = [&](std::string_view name) { return integers(to_shape(attributes.integers(name))); };
  const auto result = [&](std::string_view kernel, std::vector<Slot> arguments) {
    return call(kernel, std::move(arguments), x.type());
  };
  const auto pointwise = [&](std::string_view kernel, std::initializer_list<Slot> more = {}) {
    std::vector<Slot> arguments = broadcast_operands(x);
    arguments.insert(arguments.end(), more);
    return result(kernel, arguments);
  };
  const auto bound = [&](std::string_view name) {
    return std::isinf(attributes.real(name)) && (attributes.real(name) > 0) == (name == "max")
               ? none()
               : add(attributes.real(name));
  };
  if (const std::optional<std::string> kernel = pointwise_kernel(op)) return pointwise(*kernel);
  switch (op) {
    case Op::Iota: return result("arange.out", {whole(x.size(0))});
    case Op::Cast: return pointwise("_to_copy.out", {add(false), none()});
    case Op::Add:
    case Op::Sub: return pointwise(message("{}.out", op), {integer(1)});
    case Op::Div:
      return is_floating(x.dtype()) ? pointwise("div.out") : pointwise("div.out_mode", {add(std::string("trunc"))});
    case Op::Clamp:
      if (attributes.real("min") == -HUGE_VAL && attributes.real("max") == HUGE_VAL) return copy_of(operand(0));
      return pointwise("clamp.out", {bound("min"), bound("max")});
    case Op::Gelu:
    case Op::GeluTanh: return pointwise("gelu.out", {add(std::string(op == Op::Gelu ? "none" : "tanh"))});
    case Op::Softmax:
    case Op::LogSoftmax: return result(message("_{}.out", op), {operand(0), axis(), add(false)});
    case Op::Sum: return portable_sum(x);
    case Op::Prod: {
      Type type = x.operand(0).type();
      Slot total = operand(0);
      for (const int64_t each : attributes.integers("axes")) {
        type = reduced(type, each);
        total = call("prod.int_out", {total, integer(each), add(true), none()}, type);
      }
      return total;
    }
    case Op::Max:
    case Op::Min: return result(message("a{}.out", op), {operand(0), list("axes"), add(true)});
    case Op::ArgMax:
    case Op::ArgMin: return result(message("{}.out", op), {operand(0), axis(), add(true)});
    case Op::CumSum: return result("cumsum.out", {operand(0), axis(), none()});
    case Op::ArgSort: return portable_sort(x);
    case Op::Permute: return result("permute_copy.out", {operand(0), list("order")});
    case Op::Broadcast: return result("expand_copy.out", {operand(0), integers(x.shape()), add(false)});
    case Op::Slice: {
      const Dim& start = attributes.dim("start");
      const int64_t step = attributes.integer("step");
      return result("slice_copy.Tensor_out",
                    {operand(0), axis(), whole(start), whole(start + attributes.dim("size") * step), integer(step)});
    }
    case Op::Concat: return result("cat.out", {add(pte::TensorList{operand_slots(x)}), axis()});
    case Op::Flip: return result("flip.out", {operand(0), integers({attributes.integer("axis")})});
    case Op::Pad: return portable_pad(x);
    case Op::CheckIndex: return require_zero(operand(0));
    case Op::Take: return result("index_select.out", {operand(0), axis(), operand(1)});
    case Op::Put:
      return result("index_put.out", {operand(0), index_list(operand(1), attributes.integer("axis")), operand(2),
                                      add(attributes.flag("accumulate"))});
    case Op::Gather: return result("gather.out", {operand(0), axis(), operand(1), add(false)});
    case Op::Scatter:
      return result(attributes.flag("accumulate") ? "scatter_add.out" : "scatter.src_out",
                    {operand(0), axis(), operand(1), operand(2)});
    case Op::MatMul: return result(x.rank() == 2 ? "mm.out" : "bmm.out", operand_slots(x));
    case Op::Conv: return portable_convolution(x);
    default: fail<UnsupportedError>("the runtime has no such kernel");
  }
}

}  // namespace kiln::executorch
