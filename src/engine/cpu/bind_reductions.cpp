// Steps that work along an axis or over windows: softmax, layer normalisation, reductions, scans, sorts, searches
// and pooling.
#include <utility>

#include "engine/cpu/bind.h"
#include "ir/windows.h"
#include "kernels/reduce/pooling.h"
#include "kernels/reduce/reduction.h"
#include "kernels/reduce/scan.h"
#include "kernels/reduce/search.h"
#include "kernels/reduce/sort.h"
#include "kernels/runtime/linalg_microkernels.h"

namespace kiln::engine::cpu {
namespace {

using kernels::Lanes;
using kernels::Microkernels;
using kernels::PoolOp;
using kernels::ReductionOp;
using kernels::ScanOp;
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

BoundKernel bind_softmax_columns(SoftmaxKind kind, const Lanes& lanes, const kernels::CpuContext& cpu) {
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
      micro.linalg->normalize_group({arguments.at(0) + offset, arguments.at(1) + channel, arguments.at(2) + channel,
                                     arguments.at(3) + offset, width, length / width, epsilon});
    }
  };
  return over_rows("group_norm", context, 2, 8, some);
}

std::optional<ReductionOp> reduction_of(Op op) {
  switch (op) {
    case Op::Sum: return ReductionOp::Sum;
    case Op::Prod: return ReductionOp::Prod;
    case Op::Max: return ReductionOp::Max;
    case Op::Min: return ReductionOp::Min;
    case Op::ArgMax: return ReductionOp::ArgMax;
    case Op::ArgMin: return ReductionOp::ArgMin;
    default: return std::nullopt;
  }
}

std::optional<ScanOp> scan_of(Op op) {
  switch (op) {
    case Op::CumSum: return ScanOp::Sum;
    case Op::CumProd: return ScanOp::Prod;
    case Op::CumArgMax: return ScanOp::ArgMax;
    case Op::CumArgMin: return ScanOp::ArgMin;
    case Op::LogCumSumExp: return ScanOp::LogSumExp;
    default: return std::nullopt;
  }
}

BoundKernel bind_sort(const ReductionStep& step, const Lanes& lanes, const BindContext& context) {
  const kernels::Sort sort(lanes, step.attributes.flag("descending"), context.arrays.back().size() / lanes.count(),
                           context.cpu());
  const auto from_one_rank = [sort,
                              first = step.first_rank.evaluate(context.symbols)](const KernelArguments& arguments) {
    sort.run(arguments.arrays[0], &first, 0, arguments.at<int64_t>(1), arguments.scratch);
  };
  if (context.arrays.size() == 2) return {"sort", from_one_rank, sort.scratch_bytes()};
  const auto at_ranks = [sort, lanes](const KernelArguments& arguments) {
    const int64_t* ranks = arguments.at<int64_t>(1);
    const auto is_in_range = [&](int64_t rank) { return rank >= 0 && rank < lanes.length; };
    require<InputError>(std::all_of(ranks, ranks + lanes.count(), is_in_range), "An index is out of range");
    sort.run(arguments.arrays[0], ranks, 1, arguments.at<int64_t>(2), arguments.scratch);
  };
  return {"sort", at_ranks, sort.scratch_bytes()};
}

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

BoundKernel bind_rows(const OperatorStep& step, const BindContext& context) {
  if (step.op == Op::Softmax || step.op == Op::LogSoftmax) return bind_softmax(step, context);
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

bool has_reduction(Op op) { return reduction_of(op) || scan_of(op) || op == Op::ArgSort; }

BoundKernel bind(const ReductionStep& step, const BindContext& context) {
  const Sizes& shape = context[0].shape;
  const auto count = [&](int64_t from, int64_t to) {
    return element_count({shape.begin() + from, shape.begin() + to});
  };
  const Lanes lanes{context[0].dtype, count(0, step.first), count(step.first, step.end),
                    count(step.end, std::ssize(shape))};
  if (step.op == Op::ArgSort) return bind_sort(step, lanes, context);
  if (const std::optional<ScanOp> op = scan_of(step.op)) {
    return {"scan", [op, lanes, reversed = step.reversed, cpu = context.cpu()](const KernelArguments& arguments) {
              kernels::scan(*op, lanes, reversed, arguments.arrays[0], arguments.arrays[1], cpu);
            }};
  }
  const kernels::Reduction kernel(reduction_of(step.op).value(), lanes, context[1].dtype, context.cpu());
  return {"reduce",
          [kernel](const KernelArguments& arguments) {
            kernel.run(arguments.arrays[0], arguments.arrays[1], arguments.scratch);
          },
          kernel.scratch_bytes()};
}

BoundKernel bind_search(const OperatorStep& step, const BindContext& context) {
  const int64_t length = context[0].shape.back();
  const int64_t count = context[1].shape.back();
  if (step.op == Op::TruePositions) {
    return {"true_positions", [length, count, cpu = context.cpu()](const KernelArguments& arguments) {
              kernels::find_true_positions(arguments.at<uint8_t>(0), length, arguments.at<int64_t>(1), count, cpu);
            }};
  }
  return {"search", [rows = Lanes{context[0].dtype, context[1].size() / count, length, 1}, count,
                     right = step.attributes.flag("right"), cpu = context.cpu()](const KernelArguments& arguments) {
            kernels::search_sorted(rows, arguments.arrays[0], arguments.arrays[1], count, right,
                                   arguments.at<int64_t>(2), cpu);
          }};
}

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
