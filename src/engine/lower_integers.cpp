// The arithmetic that makes positions and masks, and the checks on indices.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/elements.h"
#include "engine/movement.h"
#include "ir/builder.h"
#include "kernels/integer_loop.h"
#include "reference/interpreter.h"

namespace kiln::engine {
namespace {

using kernels::IntegerOp;

std::optional<IntegerOp> integer_op(const Graph& graph, const Node& node) {
  using I = IntegerOp;
  static const std::map<Op, IntegerOp> operations = {
      {Op::Cast, I::Copy}, {Op::Neg, I::Neg},         {Op::Abs, I::Abs},          {Op::Not, I::Not},
      {Op::Add, I::Add},   {Op::Sub, I::Sub},         {Op::Mul, I::Mul},          {Op::Div, I::Div},
      {Op::Rem, I::Rem},   {Op::Maximum, I::Maximum}, {Op::Minimum, I::Minimum},  {Op::And, I::And},
      {Op::Or, I::Or},     {Op::Xor, I::Xor},         {Op::Equal, I::Equal},      {Op::NotEqual, I::NotEqual},
      {Op::Less, I::Less}, {Op::Where, I::Where},     {Op::CheckIndex, I::Index}, {Op::LessEqual, I::LessEqual}};
  const auto found = operations.find(node.op);
  if (found == operations.end() || is_floating(graph[node.operands.back()].type.dtype)) return std::nullopt;
  if (node.op == Op::Not && node.type.dtype == DType::Bool) return std::nullopt;
  return node.attributes.flag("wraps") ? I::WrappedIndex : found->second;
}

// The reference interpreter has the words.
[[noreturn]] void refuse(const Node& node, const Attributes& attributes, int64_t culprit) {
  const Tensor operand = tensor_of<int64_t>(DType::Int64, {1}, {culprit});
  try {
    reference::evaluate(node.op, attributes, std::vector(node.operands.size(), operand));
  } catch (const InputError& error) {
    if (!attributes.has("fills") || culprit < 0) throw;
    fail<InputError>("The state '{}' is full at its limit of {} positions. {}", attributes.text("fills"),
                     attributes.dim("size"), error.what());
  }
  fail("{} refused {}, which the reference interpreter takes.", node.op, culprit);
}

Launch bind_loop(const Node& node, IntegerOp op, const Site& site) {
  LoopNest nest{site.arrays.back().shape, {}};
  std::vector<DType> dtypes;
  for (const Array& array : site.arrays) {
    nest.strides.push_back(array.strides);
    dtypes.push_back(array.dtype);
  }
  const int64_t size = node.op == Op::CheckIndex ? node.attributes.dim("size").evaluate(site.symbols) : 0;
  return {"integer_loop",
          [&node, size, loop = kernels::IntegerLoop(op, std::move(nest), std::move(dtypes), size, site.machine())](
              const Frame& frame) {
            if (const std::optional<int64_t> culprit = loop.run(frame.arrays))
              refuse(node, node.attributes.with("size", Dim(size)), *culprit);
          }};
}

// Along an axis that every operand is merely stretched over, so is the result.
void lower_loop(Lowering& lowering, NodeId id, IntegerOp op) {
  const Node& node = lowering.graph()[id];
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(broadcasted(lowering.view(operand), node.type.shape));
  Type type = node.type;
  for (int axis = 0; axis < type.rank(); ++axis) {
    const auto is_stretched = [&](const View& view) { return view.strides[axis] == 0; };
    if (type.shape[axis].bounds().min < 1 || !std::ranges::all_of(reads, is_stretched)) continue;
    type.shape[axis] = 1;
    for (View& view : reads) view.shape[axis] = 1;
  }
  const auto is_whole = [&](const View& view) { return std::ranges::count(view.strides, Dim(0)) == 0; };
  const auto leader = std::ranges::find_if(reads, is_whole);
  const Sizes order = leader == reads.end() ? axis_range(0, type.rank()) : lowering.order_of(*leader);
  const View result = lowering.allocate(type, order);
  for (View& view : reads) view = permuted(view, order);
  lowering.emit(
      id, reads, {permuted(result, order)},
      [node = std::make_shared<const Node>(node), op](const Site& site) { return bind_loop(*node, op, site); });
  lowering.define(id, broadcasted(result, node.type.shape));
}

Launch bind_iota(const Site& site) {
  return {"iota", [count = site[0].size()](const Frame& frame) {
            std::iota(frame.at<int64_t>(0), frame.at<int64_t>(0) + count, int64_t{0});
          }};
}

Launch bind_size(const Dim& size, const Site& site) {
  const auto store = [](auto value) {
    return Launch{"size", [value](const Frame& frame) { std::memcpy(frame.arrays[0], &value, sizeof value); }};
  };
  return size.is_real() ? store(size.evaluate_real(site.symbols)) : store(size.evaluate(site.symbols));
}

}  // namespace

bool lower_integers(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (node.op == Op::Iota) {
    lowering.emit(id, {}, {lowering.allocate(node.type, {0})}, bind_iota);
  } else if (node.op == Op::Size) {
    lowering.emit(id, {}, {lowering.allocate(node.type, {})},
                  [size = node.attributes.dim("value")](const Site& site) { return bind_size(size, site); });
  } else if (const std::optional<IntegerOp> op = integer_op(lowering.graph(), node)) {
    lower_loop(lowering, id, *op);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::engine
