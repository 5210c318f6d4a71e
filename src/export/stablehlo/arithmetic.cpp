// Pointwise operators, reductions and sorting.
#include <algorithm>
#include "export/common/decompositions.h"
#include "export/stablehlo/fusion.h"
#include "export/stablehlo/translator.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

// The pointwise operators, and what each reduction applies.
constexpr std::pair<Op, std::string_view> kNames[] = {
    {Op::Neg, "negate"},
    {Op::Abs, "abs"},
    {Op::Floor, "floor"},
    {Op::Round, "round_nearest_even"},
    {Op::Sqrt, "sqrt"},
    {Op::Rsqrt, "rsqrt"},
    {Op::Exp, "exponential"},
    {Op::Log, "log"},
    {Op::Sin, "sine"},
    {Op::Cos, "cosine"},
    {Op::Tanh, "tanh"},
    {Op::Sigmoid, "logistic"},
    {Op::Not, "not"},
    {Op::Add, "add"},
    {Op::Sub, "subtract"},
    {Op::Mul, "multiply"},
    {Op::Div, "divide"},
    {Op::Rem, "remainder"},
    {Op::Pow, "power"},
    {Op::Atan2, "atan2"},
    {Op::Maximum, "maximum"},
    {Op::Minimum, "minimum"},
    {Op::And, "and"},
    {Op::Or, "or"},
    {Op::Xor, "xor"},
    {Op::Equal, "compare EQ,"},
    {Op::NotEqual, "compare NE,"},
    {Op::Less, "compare LT,"},
    {Op::LessEqual, "compare LE,"},
    {Op::Where, "select"},
    {Op::Sum, "add"},
    {Op::Prod, "multiply"},
    {Op::Max, "maximum"},
    {Op::Min, "minimum"},
};

}  // namespace

std::string name_of(Op op) {
  const auto* found = std::ranges::find(kNames, op, &std::pair<Op, std::string_view>::first);
  require<UnsupportedError>(found != std::end(kNames), "it has no such operator");
  return message("stablehlo.{}", found->second);
}

// A region of two scalars, which gives `op` of them or else the second.
std::string Translator::combiner(std::optional<Op> op, DType dtype) {
  const Type type = held({dtype, {}});
  const std::vector<Slot> pair{function_.declare(tensor_text(type)), function_.declare(tensor_text(type))};
  const std::string body = function_.region([&] {
    function_.finish_block("stablehlo.return",
                           std::vector{op ? function_.apply(name_of(*op), pair, "", type) : pair[1]});
  });
  return message("({{ ^bb0({}):{}}})", function_.arguments(pair), body);
}

Slot Translator::pointwise(Value x) {
  std::vector<Slot> operands;
  for (const Value operand : operands_of(x)) operands.push_back(slot(broadcast(operand, x.shape())));
  if (x.op() == Op::Cast) return cast_to(operands[0], x.type());
  if (x.op() != Op::Erf) return function_.apply(name_of(x.op()), operands, "", held(x.type()));
  const std::string type = tensor_text(x.type());
  return function_.add(type, message("chlo.erf {} : {} -> {}", Function::name(operands[0]), type, type));
}

Slot Translator::reduction(Value x) {
  const Sizes& axes = x.attributes().integers("axes");
  const Value squeezed = squeeze(x, axes);
  const Slot terms = follows_other_reduction(x) ? apart(x.operand(0)) : slot(x.operand(0));
  const std::vector<Slot> operands{terms, slot(neutral_element(x.graph(), x.op(), x.dtype()))};
  const std::string type = tensor_text(squeezed.type());
  const Slot result =
      function_.add(type, message("stablehlo.reduce({} init: {}) applies {} across dimensions = {} : ({}) -> {}",
                                  Function::name(operands[0]), Function::name(operands[1]), name_of(x.op()), axes,
                                  function_.types(operands), type));
  return moved(reshape(squeezed, x.shape()), {result});
}

// IREE's sort is not stable, so the places break ties.
Slot Translator::sorted_places(Value x) {
  const auto axis = static_cast<int>(x.attributes().integer("axis"));
  const Value places = broadcast(spread(iota(x.graph(), x.size(axis)), axis, x.rank()), x.shape());
  const std::vector<Slot> operands{overwritable(x.operand(0)), slot(places)};
  std::vector<Slot> sides;
  for (const DType dtype : {x.operand(0).dtype(), x.operand(0).dtype(), DType::Int64, DType::Int64}) {
    sides.push_back(function_.declare(tensor_text({dtype, {}})));
  }
  const std::string body = function_.region([&] {
    const auto of = [&](Op op, Slot a, Slot b) { return function_.apply(name_of(op), {a, b}, "", {DType::Bool, {}}); };
    const bool descends = x.attributes().flag("descending");
    const Slot leads = of(Op::Less, sides[descends ? 1 : 0], sides[descends ? 0 : 1]);
    const Slot ties = of(Op::Equal, sides[0], sides[1]);
    const Slot first = of(Op::Or, leads, of(Op::And, ties, of(Op::Less, sides[2], sides[3])));
    function_.finish_block("stablehlo.return", {&first, 1});
  });
  const std::vector<Slot> results{function_.declare(function_.type(operands[0])),
                                  function_.declare(function_.type(operands[1]))};
  function_.add_all(
      results, message("\"stablehlo.sort\"({}) <{{dimension = {} : i64}}> ({{ ^bb0({}):{}}}) : ({}) -> ({})",
                       Function::names(operands), axis, function_.arguments(sides), body, function_.types(operands),
                       function_.types(operands)));
  // Keys that nothing reads would go on the stack.
  const std::string keys = function_.type(results[0]);
  function_.add(keys, message("util.optimization_barrier {} : {}", Function::name(results[0]), keys));
  return results[1];
}

}  // namespace kiln::stablehlo
