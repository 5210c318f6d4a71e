// Fused loops in floats, and single operators on integers.
#include <map>

#include "core/elements.h"
#include "engine/cpu/bind.h"
#include "kernels/elementwise/fused_loop.h"
#include "kernels/elementwise/integer_loop.h"
#include "reference/interpreter.h"

namespace kiln::engine::cpu {
namespace {

using kernels::Arithmetic;

const std::map<Op, Arithmetic>& float_operations() {
  using A = Arithmetic;
  static const std::map<Op, Arithmetic> operations = {{Op::Add, A::Add},
                                                      {Op::Sub, A::Sub},
                                                      {Op::Mul, A::Mul},
                                                      {Op::Div, A::Div},
                                                      {Op::Maximum, A::Maximum},
                                                      {Op::Minimum, A::Minimum},
                                                      {Op::Clamp, A::Clamp},
                                                      {Op::Equal, A::Equal},
                                                      {Op::NotEqual, A::NotEqual},
                                                      {Op::Less, A::Less},
                                                      {Op::LessEqual, A::LessEqual},
                                                      {Op::Where, A::Where},
                                                      {Op::Neg, A::Neg},
                                                      {Op::Abs, A::Abs},
                                                      {Op::Sqrt, A::Sqrt},
                                                      {Op::Rsqrt, A::Rsqrt},
                                                      {Op::Exp, A::Exp},
                                                      {Op::Erf, A::Erf},
                                                      {Op::Tanh, A::Tanh},
                                                      {Op::Sigmoid, A::Sigmoid},
                                                      {Op::Silu, A::Silu},
                                                      {Op::Gelu, A::Gelu},
                                                      {Op::GeluTanh, A::GeluTanh},
                                                      {Op::HardSwish, A::HardSwish},
                                                      {Op::SiluGrad, A::SiluGrad},
                                                      {Op::GeluGrad, A::GeluGrad},
                                                      {Op::Log, A::Log},
                                                      {Op::Log1p, A::Log1p},
                                                      {Op::Log2, A::Log2},
                                                      {Op::Log10, A::Log10},
                                                      {Op::Sin, A::Sin},
                                                      {Op::Cos, A::Cos},
                                                      {Op::Pow, A::Pow},
                                                      {Op::Floor, A::Floor},
                                                      {Op::Round, A::Round},
                                                      {Op::Trunc, A::Trunc},
                                                      {Op::SignBit, A::SignBit},
                                                      {Op::Expm1, A::Expm1},
                                                      {Op::Tan, A::Tan},
                                                      {Op::Asin, A::Asin},
                                                      {Op::Acos, A::Acos},
                                                      {Op::Atan, A::Atan},
                                                      {Op::Sinh, A::Sinh},
                                                      {Op::Cosh, A::Cosh},
                                                      {Op::Asinh, A::Asinh},
                                                      {Op::Acosh, A::Acosh},
                                                      {Op::Atanh, A::Atanh},
                                                      {Op::Rem, A::Rem},
                                                      {Op::Atan2, A::Atan2}};
  return operations;
}

Arithmetic operation_of(const Formula::Instruction& instruction) {
  if (instruction.op == Op::Cast)
    return instruction.dtype == DType::Float16 ? Arithmetic::ToFloat16 : Arithmetic::ToBFloat16;
  return instruction.adds ? Arithmetic::MulAdd : float_operations().at(instruction.op);
}

using kernels::IntegerOp;

const std::map<Op, IntegerOp>& integer_operations() {
  using I = IntegerOp;
  static const std::map<Op, IntegerOp> operations = {
      {Op::Cast, I::Copy}, {Op::Neg, I::Neg},         {Op::Abs, I::Abs},          {Op::Not, I::Not},
      {Op::Add, I::Add},   {Op::Sub, I::Sub},         {Op::Mul, I::Mul},          {Op::Div, I::Div},
      {Op::Rem, I::Rem},   {Op::Maximum, I::Maximum}, {Op::Minimum, I::Minimum},  {Op::And, I::And},
      {Op::Or, I::Or},     {Op::Xor, I::Xor},         {Op::Equal, I::Equal},      {Op::NotEqual, I::NotEqual},
      {Op::Less, I::Less}, {Op::Where, I::Where},     {Op::CheckIndex, I::Index}, {Op::LessEqual, I::LessEqual},
      {Op::Pow, I::Pow}};
  return operations;
}

IntegerOp operation_of(const IntegerStep& step, DType result) {
  if (result == DType::Bool) {
    switch (step.op) {
      case Op::Not: return IntegerOp::LogicalNot;
      case Op::And: return IntegerOp::LogicalAnd;
      case Op::Or: return IntegerOp::LogicalOr;
      case Op::Xor: return IntegerOp::LogicalXor;
      default: break;
    }
  }
  return step.attributes.flag("wraps") ? IntegerOp::WrappedIndex : integer_operations().at(step.op);
}

// The reference interpreter has the words.
[[noreturn]] void refuse(Op op, const Attributes& attributes, int64_t culprit) {
  const Tensor operand = tensor_of<int64_t>(DType::Int64, {1}, {culprit});
  try {
    reference::evaluate(op, attributes, std::vector(info(op).min_operands, operand));
  } catch (const InputError& error) {
    if (!attributes.has("fills") || culprit < 0) throw;
    fail<InputError>("The state '{}' is full at its limit of {} positions. {}", attributes.text("fills"),
                     attributes.dim("size"), error.what());
  }
  fail("{} refused {}, which the reference interpreter takes.", op, culprit);
}

}  // namespace

bool has_arithmetic(Op op, DType dtype) {
  const auto found = float_operations().find(op);
  return found != float_operations().end() &&
         (dtype == DType::Float32 || (dtype == DType::Float64 && kernels::has_float64_form(found->second)));
}

bool has_integer_loop(Op op, DType dtype) { return integer_operations().contains(op) && !is_floating(dtype); }

BoundKernel bind(const LoopStep& step, const BindContext& context) {
  kernels::Formula formula{step.formula.dtype, step.formula.inputs, step.formula.constants};
  for (const Formula::Instruction& instruction : step.formula.instructions)
    formula.instructions.push_back({operation_of(instruction), instruction.operands});
  for (const auto& [value, sums] : step.formula.outputs) formula.outputs.push_back({value, sums});
  std::vector<kernels::LoopArray> arrays;
  for (const Array& array : context.arrays) arrays.push_back({array.dtype, array.strides});
  const Array& result = context.arrays.back();
  auto loop = std::make_shared<kernels::FusedLoop>(std::move(formula), result.shape, arrays, context.cpu());
  return {"fused_loop", [loop](const KernelArguments& arguments) { loop->run(arguments.arrays, arguments.scratch); },
          loop->scratch_bytes(),
          static_cast<double>(result.size()) * static_cast<double>(step.formula.instructions.size())};
}

BoundKernel bind(const IntegerStep& step, const BindContext& context) {
  const IntegerOp op = operation_of(step, context.arrays.back().dtype);
  LoopNest nest{context.arrays.back().shape, {}};
  std::vector<DType> dtypes;
  for (const Array& array : context.arrays) {
    nest.strides.push_back(array.strides);
    dtypes.push_back(array.dtype);
  }
  const int64_t size = step.op == Op::CheckIndex ? step.attributes.dim("size").evaluate(context.symbols) : 0;
  return {"integer_loop",
          [&step, size, loop = kernels::IntegerLoop(op, std::move(nest), std::move(dtypes), size, context.cpu())](
              const KernelArguments& arguments) {
            if (const std::optional<int64_t> culprit = loop.run(arguments.arrays))
              refuse(step.op, step.attributes.with("size", Dim(size)), *culprit);
          }};
}

}  // namespace kiln::engine::cpu
