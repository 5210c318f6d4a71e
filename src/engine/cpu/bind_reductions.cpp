// Steps that work along an axis or over windows: softmax, layer normalisation, reductions, scans, sorts and pooling.
#include "engine/cpu/bind.h"
#include "ir/windows.h"
#include "kernels/reduce/pooling.h"
#include "kernels/reduce/reduction.h"

namespace kiln::engine::cpu {
namespace {

using kernels::Microkernels;
using kernels::ReductionOp;

// Calls `some(micro, arguments, offset, rows, length)` over the rows of a dense array.
template <class Some>
BoundKernel over_rows(std::string name, const BindContext& context, size_t axis, double flops_per_element, Some some) {
  const int64_t length = context[0].shape[axis];
  const int64_t rows = context[0].size() / length;
  const double flops = flops_per_element * static_cast<double>(context[0].size());
  const auto run = [=, cpu = context.cpu()](const KernelArguments& arguments) {
    cpu.split(rows, flops / cpu.micro->lanes + 50.0 * static_cast<double>(rows),
              [&](Range range, int) { some(*cpu.micro, arguments, range.begin * length, range.size(), length); });
  };
  return {std::move(name), run, 0, flops};
}

BoundKernel bind_softmax(const OperatorStep& step, const BindContext& context) {
  using kernels::SoftmaxKind;
  SoftmaxKind kind = step.attributes.flag("safe") ? SoftmaxKind::Safe : SoftmaxKind::Plain;
  if (step.op == Op::LogSoftmax) kind = SoftmaxKind::Log;
  const auto some = [kind](const Microkernels& micro, const KernelArguments& arguments, int64_t offset, int64_t rows,
                           int64_t length) {
    for (; rows > 0; --rows, offset += length)
      micro.softmax_row({arguments.at(0) + offset, arguments.at(1) + offset, length, kind});
  };
  return over_rows("softmax_rows", context, step.attributes.integer("axis"), 16, some);
}

std::optional<ReductionOp> operation_of(const OperatorStep& step) {
  switch (step.op) {
    case Op::Sum: return ReductionOp::Sum;
    case Op::CumSum: return ReductionOp::CumSum;
    case Op::Max: return ReductionOp::Max;
    case Op::Min: return ReductionOp::Min;
    case Op::ArgMax: return ReductionOp::ArgMax;
    case Op::ArgMin: return ReductionOp::ArgMin;
    case Op::ArgSort: return step.attributes.flag("descending") ? ReductionOp::Descending : ReductionOp::Ascending;
    default: return std::nullopt;
  }
}

}  // namespace

BoundKernel bind_rows(const OperatorStep& step, const BindContext& context) {
  if (step.op == Op::Softmax || step.op == Op::LogSoftmax) return bind_softmax(step, context);
  const size_t axis = context[0].shape.size() - 1;
  const auto epsilon = static_cast<float>(step.attributes.real("epsilon"));
  const auto forward = [epsilon](const Microkernels& micro, const KernelArguments& arguments, int64_t offset,
                                 int64_t rows, int64_t length) {
    micro.layer_norm_rows(
        {arguments.at(0) + offset, arguments.at(1), arguments.at(2), arguments.at(3) + offset, rows, length, epsilon});
  };
  const auto backward = [epsilon](const Microkernels& micro, const KernelArguments& arguments, int64_t offset,
                                  int64_t rows, int64_t length) {
    for (; rows > 0; --rows, offset += length)
      micro.layer_norm_gradient_row({arguments.at(0) + offset, arguments.at(1), arguments.at(2) + offset,
                                     arguments.at(3) + offset, length, epsilon});
  };
  const auto by_root_mean_square = [epsilon](const Microkernels& micro, const KernelArguments& arguments,
                                             int64_t offset, int64_t rows, int64_t length) {
    micro.rms_norm_rows(
        {arguments.at(0) + offset, arguments.at(1), nullptr, arguments.at(2) + offset, rows, length, epsilon});
  };
  if (step.op == Op::RmsNorm) return over_rows("rms_norm_rows", context, axis, 4, by_root_mean_square);
  return step.op == Op::LayerNorm ? over_rows("layer_norm_rows", context, axis, 8, forward)
                                  : over_rows("layer_norm_gradient_rows", context, axis, 14, backward);
}

bool has_reduction(const OperatorStep& step, DType dtype) {
  const bool adds = step.op == Op::Sum || step.op == Op::CumSum;
  return operation_of(step) && kernels::Reduction::takes(dtype) && !(adds && dtype == DType::Bool);
}

BoundKernel bind(const ReductionStep& step, const BindContext& context) {
  const Sizes& shape = context[0].shape;
  const auto count = [&](int64_t from, int64_t to) {
    return element_count({shape.begin() + from, shape.begin() + to});
  };
  const int64_t length = count(step.first, step.end);
  const kernels::Reduction kernel(operation_of(step).value(),
                                  {context[0].dtype, count(0, step.first), length, count(step.end, std::ssize(shape)),
                                   step.wanted ? step.wanted->evaluate(context.symbols) : length},
                                  context.cpu());
  const char* name = step.op == Op::ArgSort ? "sort" : (step.op == Op::CumSum ? "scan" : "reduce");
  return {name,
          [kernel](const KernelArguments& arguments) {
            kernel.run(arguments.arrays[0], arguments.arrays[1], arguments.scratch);
          },
          kernel.scratch_bytes()};
}

BoundKernel bind_pool(const OperatorStep& step, const BindContext& context) {
  const bool backward = step.op == Op::MaxPoolGrad || step.op == Op::AvgPoolGrad;
  const Sizes& wide = (backward ? context.arrays.back() : context[0]).shape;
  const Sizes& narrow = context[context.arrays.size() - (backward ? 2 : 1)].shape;
  auto pooling = std::make_shared<kernels::Pooling>(
      wide, pool_spans(step.attributes.bound(context.symbols), wide, narrow), context.cpu());
  return {"pool_rows", [pooling, op = step.op](const KernelArguments& arguments) {
            switch (op) {
              case Op::MaxPool: return pooling->maximum(arguments.at(0), arguments.at(1));
              case Op::AvgPool: return pooling->average(arguments.at(0), arguments.at(1));
              case Op::MaxPoolGrad: return pooling->maximum_gradient(arguments.at(0), arguments.at(1), arguments.at(2));
              default: return pooling->average_gradient(arguments.at(0), arguments.at(1));
            }
          }};
}

}  // namespace kiln::engine::cpu
