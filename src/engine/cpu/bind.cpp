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

BoundKernel bind(const OperatorStep& step, const BindContext& context) {
  if (const Binder binder = data_binder(step.op, context[0].dtype)) return binder(step, context);
  switch (step.op) {
    case Op::Softmax:
    case Op::LogSoftmax:
    case Op::LayerNorm:
    case Op::RmsNorm:
    case Op::LayerNormGrad: return bind_rows(step, context);
    case Op::SearchSorted:
    case Op::TruePositions: return bind_search(step, context);
    case Op::MaxPool:
    case Op::MaxPoolIndex:
    case Op::MaxPoolGrad:
    case Op::AvgPool:
    case Op::AvgPoolGrad: return bind_pool(step, context);
    case Op::MatMul:
    case Op::Conv:
    case Op::ConvWeightGrad: return bind_wide_product(step, context);
    case Op::Recurrence:
    case Op::RecurrenceGrad: return bind_recurrence(step, context);
    case Op::AttentionLogSum:
    case Op::Attention: return bind_attention(step, context);
    case Op::AttentionGrad: return bind_attention_gradient(step, context);
    default: fail<UnsupportedError>("The CPU has no kernel for '{}'.", step.op);
  }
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
