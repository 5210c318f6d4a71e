// Steps that move or make elements, with no arithmetic on them.
#include <cstring>
#include <numeric>

#include "core/elements.h"
#include "core/random.h"
#include "engine/cpu/bind.h"
#include "engine/cpu/packed_weights.h"
#include "kernels/data/copy.h"
#include "kernels/data/indexing.h"
#include "kernels/gemm/panel_weights.h"
#include "reference/interpreter.h"

namespace kiln::engine::cpu {
namespace {

kernels::ScatterOp scatter_op_of(const OperatorStep& step) {
  using enum kernels::ScatterOp;
  if (step.op != Op::ScatterReduce) return step.attributes.flag("accumulate") ? Add : Replace;
  const std::string& reduction = step.attributes.text("reduction");
  return reduction == "prod" ? Multiply : (reduction == "max" ? Max : Min);
}

BoundKernel bind_iota(const BindContext& context) {
  return {"iota", [count = context[0].size()](const KernelArguments& arguments) {
            std::iota(arguments.at<int64_t>(0), arguments.at<int64_t>(0) + count, int64_t{0});
          }};
}

BoundKernel bind_size(const Dim& size, const BindContext& context) {
  const auto store = [](auto value) {
    return BoundKernel{
        "size", [value](const KernelArguments& arguments) { std::memcpy(arguments.arrays[0], &value, sizeof value); }};
  };
  return size.is_real() ? store(size.evaluate_real(context.symbols)) : store(size.evaluate(context.symbols));
}

BoundKernel bind_random(int64_t number, const BindContext& context) {
  return {"random", [number, count = context[1].size(), cpu = context.cpu()](const KernelArguments& arguments) {
            const RandomStream stream(arguments.at<int64_t>(0)[0], arguments.at<int64_t>(0)[1], number);
            cpu.split(count, 4.0 * static_cast<double>(count), [&](Range range, int) {
              for (int64_t i = range.begin; i < range.end; ++i) arguments.at(1)[i] = stream.uniform(i);
            });
          }};
}

// An embedding that is also a linear layer's weights is read from that layer's packing.
std::optional<BoundKernel> bind_tied_lookup(const BindContext& context) {
  const Array& table = context[0];
  const auto linear = table.constant >= 0 ? context.weights.uses_of(table.constant).linear : std::nullopt;
  if (!linear) return std::nullopt;
  const auto& [shape, format] = *linear;
  const int64_t row = shape[1] / info(format).per_element();
  if (table.shape != Sizes{shape[0], row} || table.strides != Sizes{row, 1} || context[2].strides != Sizes{row, 1} ||
      shape[1] % info(format).per_word() != 0) {
    return std::nullopt;
  }
  const auto panels = std::make_shared<const kernels::PanelWeights>(
      kernels::Contraction{.depth = {{.size = shape[1], .b = 1}}, .columns = {.size = shape[0], .b = shape[1]}}, format,
      kernels::layout_for(format, context.cpu().micro->float_kernel()), context.cpu());
  const Array numbers{table.dtype, 0, shape, {shape[1], 1}, table.constant, table.place};
  const std::byte* packed = context.over({&numbers, 1}).packed(0, format, panels);
  return BoundKernel{"gather_packed", [=, count = context[2].shape[0], step = context[1].strides[0], rows = shape[0],
                                       bytes = row * size_of(table.dtype)](const KernelArguments& arguments) {
                       for (int64_t i = 0; i < count; ++i) {
                         const int64_t index = arguments.at<int64_t>(1)[i * step];
                         require_in_range(index >= 0 && index < rows);
                         panels->read_column(packed, index, arguments.at<std::byte>(2) + i * bytes);
                       }
                     }};
}

BoundKernel bind_source(const OperatorStep& step, const BindContext& context) {
  if (step.op == Op::Iota) return bind_iota(context);
  if (step.op == Op::Size) return bind_size(step.attributes.dim("value"), context);
  return bind_random(step.attributes.integer("stream"), context);
}

BoundKernel bind_gather(const OperatorStep& step, const BindContext& context) {
  const int64_t axis = step.attributes.integer("axis");
  if (auto kernel = step.op == Op::Take && axis == 0 ? bind_tied_lookup(context) : std::nullopt) return *kernel;
  const kernels::Indexing indexing({context[0].dtype, context[2].shape, axis, context[0].shape[axis],
                                    context[0].strides, context[1].strides, context[2].strides},
                                   std::nullopt, context.cpu());
  return {"gather", [indexing](const KernelArguments& arguments) {
            require_in_range(indexing.run(arguments.arrays[0], arguments.at<int64_t>(1), arguments.arrays[2]));
          }};
}

// The reference interpreter has the words of a refusal.
BoundKernel bind_check(const OperatorStep& step, const BindContext& context) {
  LoopNest nest{context[0].shape, {context[0].strides}};
  for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
    if (nest.strides[0][axis] == 0) nest.sizes[axis] = std::min<int64_t>(nest.sizes[axis], 1);
  }
  return {
      "check_indices", [&step, nest = nest.merged(1), size = step.attributes.dim("size").evaluate(context.symbols),
                        cpu = context.cpu()](const KernelArguments& arguments) {
        if (const std::optional<int64_t> culprit = kernels::find_outside(arguments.at<int64_t>(0), nest, size, cpu)) {
          reference::evaluate(step.op, step.attributes.with("size", Dim(size)),
                              std::vector{tensor_of<int64_t>(DType::Int64, {1}, {*culprit})});
        }
      }};
}

}  // namespace

BoundKernel bind(const CopyStep& /*step*/, const BindContext& context) {
  const kernels::Copy copy(size_of(context[0].dtype), context[0].shape, context[0].strides, context[1].strides,
                           context.cpu());
  return {"copy", [copy](const KernelArguments& arguments) { copy.run(arguments.arrays[0], arguments.arrays[1]); }};
}

Binder data_binder(Op op, DType /*dtype*/) {
  switch (op) {
    case Op::Take:
    case Op::Gather: return bind_gather;
    case Op::CheckIndex: return bind_check;
    case Op::Iota:
    case Op::Size:
    case Op::Random: return bind_source;
    default: return nullptr;
  }
}

bool has_update(const OperatorStep& step, DType dtype) {
  return kernels::Indexing::can_scatter(dtype, scatter_op_of(step));
}

BoundKernel bind(const UpdateStep& step, const BindContext& context) {
  const View& window = step.window;
  const size_t result = context.arrays.size() - 1;
  const Array& elements = context[result - 1];
  const int64_t width = size_of(elements.dtype);
  const Sizes strides = evaluate(window.strides, context.symbols);
  const auto prepare =
      [whole = kernels::Copy(width, context[0].shape, context[0].strides, context[result].strides, context.cpu()),
       start = window.offset.evaluate(context.symbols) * width, result](const KernelArguments& arguments) {
        if (arguments.arrays[0] != arguments.arrays[result]) whole.run(arguments.arrays[0], arguments.arrays[result]);
        return arguments.at<std::byte>(result) + start;
      };
  if (step.op == Op::UpdateSlice) {
    return {"update_slice",
            [prepare, part = kernels::Copy(width, elements.shape, elements.strides, strides, context.cpu())](
                const KernelArguments& arguments) { part.run(arguments.arrays[1], prepare(arguments)); }};
  }
  const int64_t axis = step.attributes.integer("axis");
  const kernels::Indexing indexing({elements.dtype, elements.shape, axis, window.shape[axis].evaluate(context.symbols),
                                    strides, context[1].strides, elements.strides},
                                   scatter_op_of(step), context.cpu());
  return {"scatter", [prepare, indexing](const KernelArguments& arguments) {
            require_in_range(indexing.run(prepare(arguments), arguments.at<int64_t>(1), arguments.arrays[2]));
          }};
}

}  // namespace kiln::engine::cpu
