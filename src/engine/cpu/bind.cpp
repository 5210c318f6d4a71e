#include "engine/cpu/bind.h"

#include <cstring>

#include "engine/cpu/packed_weights.h"
#include "reference/interpreter.h"

namespace kiln::engine::cpu {

const std::byte* BindContext::packed(size_t index, Format format,
                                     const std::shared_ptr<const kernels::Packer>& packer) const {
  is_packed[arrays[index].place] = true;
  return weights.packed(arrays[index], format, packer);
}

BoundKernel bind(const Step& step, const BindContext& context) {
  return std::visit([&](const auto& work) { return cpu::bind(work, context); }, step.work);
}

Binder binder_for(Op op, DType dtype) {
  for (const auto family : {data_binder, resampling_binder, linalg_binder, normalization_binder}) {
    if (const Binder binder = family(op, dtype)) return binder;
  }
  const bool is_float32 = dtype == DType::Float32;
  switch (op) {
    case Op::Attention:
    case Op::AttentionLogSum: return is_float32 ? bind_attention : nullptr;
    case Op::AttentionGrad: return is_float32 ? bind_attention_gradient : nullptr;
    case Op::Recurrence:
    case Op::RecurrenceGrad: return is_float32 ? bind_recurrence : nullptr;
    case Op::SearchSorted:
    case Op::TruePositions: return bind_search;
    case Op::MaxPool:
    case Op::MaxPoolIndex:
    case Op::MaxPoolGrad:
    case Op::AvgPool:
    case Op::AvgPoolGrad: return bind_pool;
    case Op::MatMul:
    case Op::Conv:
    case Op::ConvWeightGrad: return dtype == DType::Float64 || dtype == DType::Int64 ? bind_wide_product : nullptr;
    default: return nullptr;
  }
}

BoundKernel bind(const OperatorStep& step, const BindContext& context) {
  const Binder binder = binder_for(step.op, context[0].dtype);
  require<UnsupportedError>(binder != nullptr, "The CPU has no kernel for '{}'.", step.op);
  return binder(step, context);
}

BoundKernel bind(const ReferenceStep& step, const BindContext& context) {
  return {"reference",
          [op = step.op, attributes = step.attributes.bound(context.symbols),
           arrays = std::vector(context.arrays.begin(), context.arrays.end() - 1)](const KernelArguments& arguments) {
            std::vector<Tensor> operands;
            operands.reserve(arrays.size());
            for (size_t i = 0; i < arrays.size(); ++i)
              operands.push_back(Tensor::borrow(arrays[i].dtype, arrays[i].shape, arguments.arrays[i]));
            const Tensor result = reference::evaluate(op, attributes, operands);
            std::memcpy(arguments.arrays[arrays.size()], result.bytes(), result.byte_size());
          }};
}

}  // namespace kiln::engine::cpu
