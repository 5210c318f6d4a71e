#include "engine/cpu/bind_layer.h"
#include "engine/cpu/layer_shapes.h"
#include "kernels/gemm/wide_gemm.h"

namespace kiln::engine::cpu {
namespace {

kernels::Contraction loops_of(const OperatorStep& step, const BindContext& context) {
  if (step.op == Op::MatMul) return matmul_shape(context[0], context[1], context[2]);
  if (step.op == Op::Conv) return as_contraction(conv_shape(step.attributes, context[0], context[1], context[2]));
  return as_weight_gradient(conv_shape(step.attributes, context[0], context[2], context[1]));
}

}  // namespace

BoundKernel bind_wide_product(const OperatorStep& step, const BindContext& context) {
  const bool are_integers = context[0].dtype == DType::Int64;
  const auto product = std::make_shared<const kernels::WideGemm>(loops_of(step, context), are_integers, context.cpu());
  const auto run = [product](const KernelArguments& arguments) {
    product->run(arguments.arrays[0], arguments.arrays[1], arguments.arrays[2], arguments.scratch);
  };
  return {are_integers ? "int64_gemm" : "float64_gemm", run, product->scratch_bytes(),
          flops_of(LayerStep{step.op}, context)};
}

}  // namespace kiln::engine::cpu
