#include "engine/cpu/bind.h"
#include "ir/recurrence.h"
#include "kernels/recurrent/recurrence.h"

namespace kiln::engine::cpu {

BoundKernel bind_recurrence(const OperatorStep& step, const BindContext& context) {
  const bool goes_back = step.op == Op::RecurrenceGrad;
  const size_t place = goes_back ? 3 : 2;
  const Array& weights = context[place];
  const kernels::RecurrenceShape shape{cell_in(step.attributes), context[0].shape[0], context[0].shape[1],
                                       weights.shape[1],         weights.strides[0],  weights.strides[1]};
  const auto layer =
      std::make_shared<const kernels::Recurrence>(shape, goes_back, weights.constant >= 0, context.cpu());
  const std::byte* packed =
      weights.constant >= 0 ? context.packed(place, Format::Float32, {layer, &layer->packer()}) : nullptr;
  const auto run = [=](const KernelArguments& arguments) {
    const kernels::RecurrenceCall call{arguments.at(0),
                                       {packed != nullptr ? packed : arguments.at<std::byte>(place)},
                                       arguments.at(goes_back ? 2 : 4),
                                       arguments.scratch};
    goes_back ? layer->run_back(call, arguments.at(1), arguments.at(4), arguments.at(5))
              : layer->run(call, arguments.at(1), arguments.at(3));
  };
  return {layer->name(), run, layer->scratch_bytes(),
          2.0 * static_cast<double>(context[0].size()) * static_cast<double>(shape.width)};
}

}  // namespace kiln::engine::cpu
