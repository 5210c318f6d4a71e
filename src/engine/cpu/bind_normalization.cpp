// Softmax, and layer, RMS and group normalisation.
#include "engine/cpu/bind.h"
#include "kernels/reduce/lanes.h"

namespace kiln::engine::cpu {
namespace {

using kernels::Microkernels;
using kernels::SoftmaxKind;

constexpr double kSoftmaxFlops = 16;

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

BoundKernel bind_softmax_columns(SoftmaxKind kind, const kernels::Lanes& lanes, const kernels::CpuContext& cpu) {
  // A strip fits in L1, unless it would then be narrower than a few cache lines.
  constexpr int64_t kStripFloats = 4096;
  const int64_t strip =
      std::clamp<int64_t>(kStripFloats / lanes.length / kernels::kMaxLanes, 2, 32) * kernels::kMaxLanes;
  const int64_t across = divide_up(lanes.inner, strip);
  kernels::ScratchPlan scratch;
  const kernels::Area<> copies =
      scratch.add((lanes.length + 3) * std::min(strip, round_up(lanes.inner, kernels::kMaxLanes)), cpu.threads());
  const double flops = kSoftmaxFlops * lanes.elements();
  const auto run = [=](const KernelArguments& arguments) {
    cpu.split(lanes.outer * across, flops / cpu.micro->lanes, [&](Range range, int thread) {
      for (int64_t item = range.begin; item < range.end; ++item) {
        const int64_t column = item % across * strip;
        const int64_t start = item / across * lanes.length * lanes.inner + column;
        cpu.micro->softmax_columns({arguments.at(0) + start, arguments.at(1) + start, lanes.length,
                                    std::min(strip, lanes.inner - column), lanes.inner, kind,
                                    copies.in(arguments.scratch, thread)});
      }
    });
  };
  return {"softmax_columns", run, scratch.bytes(), flops};
}

BoundKernel bind_softmax(const OperatorStep& step, const BindContext& context) {
  SoftmaxKind kind = step.attributes.flag("safe") ? SoftmaxKind::Safe : SoftmaxKind::Plain;
  if (step.op == Op::LogSoftmax) kind = SoftmaxKind::Log;
  const int64_t axis = step.attributes.integer("axis");
  const int64_t size = context[0].shape[axis];
  if (const int64_t inner = context[0].strides[axis]; size > 1 && inner > 1)
    return bind_softmax_columns(kind, {DType::Float32, context[0].size() / size / inner, size, inner}, context.cpu());
  const auto some = [kind](const Microkernels& micro, const KernelArguments& arguments, int64_t offset, int64_t rows,
                           int64_t length) {
    for (; rows > 0; --rows, offset += length)
      micro.softmax_row({arguments.at(0) + offset, arguments.at(1) + offset, length, kind});
  };
  return over_rows("softmax_rows", context, axis, kSoftmaxFlops, some);
}

// The arrays are [image, group, element], each channel's weight and bias, and the result.
BoundKernel bind_group_norm(float epsilon, const BindContext& context) {
  const auto some = [epsilon, groups = context[0].shape[1], width = context[1].size() / context[0].shape[1]](
                        const Microkernels& micro, const KernelArguments& arguments, int64_t offset, int64_t rows,
                        int64_t length) {
    for (; rows > 0; --rows, offset += length) {
      const int64_t channel = offset / length % groups * width;
      micro.normalize_group({arguments.at(0) + offset, arguments.at(1) + channel, arguments.at(2) + channel,
                             arguments.at(3) + offset, width, length / width, epsilon});
    }
  };
  return over_rows("group_norm", context, 2, 8, some);
}

BoundKernel bind_norm(const OperatorStep& step, const BindContext& context) {
  const size_t axis = context[0].shape.size() - 1;
  const auto epsilon = static_cast<float>(step.attributes.real("epsilon"));
  if (step.attributes.flag("by_channel")) return bind_group_norm(epsilon, context);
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

}  // namespace

Binder normalization_binder(Op op, DType dtype) {
  if (dtype != DType::Float32) return nullptr;
  switch (op) {
    case Op::Softmax:
    case Op::LogSoftmax: return bind_softmax;
    case Op::LayerNorm:
    case Op::RmsNorm:
    case Op::LayerNormGrad: return bind_norm;
    default: return nullptr;
  }
}

}  // namespace kiln::engine::cpu
