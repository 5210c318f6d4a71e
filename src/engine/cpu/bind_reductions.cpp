// Reductions, scans, sorts and searches.

#include "engine/cpu/bind.h"
#include "kernels/reduce/reduction.h"
#include "kernels/reduce/scan.h"
#include "kernels/reduce/search.h"
#include "kernels/reduce/sort.h"

namespace kiln::engine::cpu {
namespace {

using kernels::Lanes;
using kernels::ReductionOp;
using kernels::ScanOp;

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
    require_in_range(std::all_of(ranks, ranks + lanes.count(), is_in_range));
    sort.run(arguments.arrays[0], ranks, 1, arguments.at<int64_t>(2), arguments.scratch);
  };
  return {"sort", at_ranks, sort.scratch_bytes()};
}

}  // namespace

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

}  // namespace kiln::engine::cpu
