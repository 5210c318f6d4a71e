#include <utility>
#include "engine/cpu/bind.h"
#include "ir/windows.h"
#include "kernels/reduce/pooling.h"

namespace kiln::engine::cpu {
namespace {

using kernels::PoolOp;

BoundKernel bind_planar_pool(Op op, Sizes wide, const std::vector<std::vector<PoolSpan>>& spans,
                             const BindContext& context) {
  wide[0] *= std::exchange(wide[1], 1);
  require<UnsupportedError>(element_count(wide) / wide[0] <= INT32_MAX,
                            "Pooling takes under 2^31 elements in a channel.");
  auto pooling = std::make_shared<kernels::Pooling>(wide, spans, context.cpu());
  return {"pool_planes", [pooling, op, dtype = context[0].dtype](const KernelArguments& arguments) {
            void* const* arrays = arguments.arrays;
            switch (op) {
              case Op::MaxPool: return pooling->planar(PoolOp::Max, dtype, arrays[0], arrays[1], nullptr);
              case Op::MaxPoolIndex: return pooling->planar(PoolOp::MaxIndex, dtype, arrays[0], arrays[1], nullptr);
              case Op::AvgPool: return pooling->planar(PoolOp::Average, dtype, arrays[0], arrays[1], nullptr);
              case Op::MaxPoolGrad: return pooling->planar(PoolOp::MaxGradient, dtype, arrays[0], arrays[1], arrays[2]);
              default: return pooling->planar(PoolOp::AverageGradient, dtype, arrays[1], arrays[0], arrays[1]);
            }
          }};
}

}  // namespace

BoundKernel bind_pool(const OperatorStep& step, const BindContext& context) {
  const bool backward = step.op == Op::MaxPoolGrad || step.op == Op::AvgPoolGrad;
  const Sizes& wide = (backward ? context.arrays.back() : context[0]).shape;
  const Sizes& narrow = context[context.arrays.size() - (backward ? 2 : 1)].shape;
  const auto spans = pool_spans(step.attributes.bound(context.symbols), wide, narrow);
  if (step.attributes.flag("planar")) return bind_planar_pool(step.op, wide, spans, context);
  auto pooling = std::make_shared<kernels::Pooling>(wide, spans, context.cpu());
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
