#include "kernels/gemm/blocking.h"

#include <limits>

namespace kiln::kernels {
namespace {

// Costs are in cycles. Operands come from L3 or another core at about four floats a cycle, but mostly in the shadow
// of the arithmetic.
constexpr double kCyclesPerOperandFloat = 0.1;
// A copy is in no shadow.
constexpr double kCyclesPerGatheredFloat = 1;
constexpr double kCyclesPerPartialSum = 0.5;
constexpr double kTaskCycles = 300;
constexpr double kWakeCycles = 2000;
// Threads run at uneven speeds, so part of one task is expected to finish alone.
constexpr double kStraggle = 0.15;
constexpr int64_t kShallowDepth = 32;
constexpr int64_t kMaxBlockRows = 512;
constexpr int64_t kMaxPartialSums = int64_t{1} << 21;
// Blocks of the depth add up in float32 and parts in float64, so this bounds the rounding of a long product.
constexpr int64_t kMaxBlocksInPart = 256;

double finish_time(const ProductSizes& sizes, const Blocking& blocking, const MatrixKernel& kernel,
                   const CpuContext& cpu) {
  const Panels panels(sizes.columns, kernel);
  const auto rows = static_cast<double>(divide_up(sizes.rows, blocking.row_blocks));
  const auto columns = static_cast<double>(
      std::min(divide_up(panels.count(), blocking.column_groups) * panels.width(), panels.padded_columns()));
  const auto depth = static_cast<double>(divide_up(sizes.depth_blocks, blocking.depth_parts) * sizes.block_depth);
  const double arithmetic = std::max<double>(rows, kernel.tile_rows / 2.0) * columns * depth /
                            (2.0 * kernel.column_alignment * std::min(kernel.step_words, 2));
  const double partial = blocking.depth_parts > 1 ? rows * columns * kCyclesPerPartialSum + kWakeCycles : 0;
  const auto cycles_per_float = [](bool gathers) { return gathers ? kCyclesPerGatheredFloat : kCyclesPerOperandFloat; };
  const double operands =
      (rows * cycles_per_float(sizes.gathers_a) + columns * cycles_per_float(sizes.gathers_b)) * depth;
  const double task = arithmetic + operands + partial + kTaskCycles;
  const int64_t tasks = sizes.batch * blocking.row_blocks * blocking.column_groups * blocking.depth_parts;
  const auto rounds = static_cast<double>(divide_up(tasks, cpu.threads()));
  return cpu.threads() == 1 || tasks == 1 ? rounds * task : (rounds + kStraggle) * task + kWakeCycles;
}

// From `least` to `most`: the counts that deal evenly among the threads, thinning out as they grow.
std::vector<int64_t> candidates(int64_t least, int64_t most, int64_t threads) {
  std::vector<int64_t> counts{least};
  for (int64_t count = 2; count <= std::min(most, 8 * threads); count += 1 + count / 8) {
    if (count > least) counts.push_back(count);
  }
  for (int64_t count : {round_up(least, threads), round_up(2 * least, threads), threads, 2 * threads, 4 * threads}) {
    if (count > least && count <= most) counts.push_back(count);
  }
  return counts;
}

}  // namespace

Blocking choose_blocking(const ProductSizes& sizes, const MatrixKernel& kernel, const CpuContext& cpu) {
  const Panels panels(sizes.columns, kernel);
  // A's block shares L2 with a panel of B, the next panel, and C.
  const int64_t most_rows =
      std::clamp<int64_t>(l2_floats() / 2 / std::max<int64_t>(sizes.block_depth, 1), 48, kMaxBlockRows);
  // A shallow product is bound by writing C, which streams from memory only when few rows are walked at a time.
  const bool is_shallow = sizes.depth <= kShallowDepth && sizes.columns > kShallowDepth * panels.width() / 4;
  // At an adapter's rank, though, one tile is too little work for a call.
  const int64_t few_rows =
      kernel.tile_rows * std::clamp<int64_t>(kShallowDepth / std::max<int64_t>(sizes.depth, 1), 1, 4);
  const int64_t least_row_blocks = divide_up(sizes.rows, is_shallow ? few_rows : most_rows);
  const int64_t most_parts = std::min(sizes.depth_blocks, kMaxPartialSums / (sizes.batch * sizes.rows * sizes.columns));
  const int64_t least_parts = divide_up(sizes.depth_blocks, kMaxBlocksInPart);
  Blocking best{least_row_blocks, 1, least_parts};
  if (cpu.threads() == 1) return best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto column_choices = candidates(1, panels.count(), cpu.threads());
  for (int64_t row_blocks : candidates(least_row_blocks, divide_up(sizes.rows, kernel.tile_rows), cpu.threads())) {
    for (int64_t column_groups : column_choices) {
      for (int64_t multiple : {1, cpu.threads(), 4 * cpu.threads()}) {
        const int64_t parts = round_up(least_parts, multiple);
        if (parts > std::max(most_parts, least_parts)) break;
        const Blocking blocking{row_blocks, column_groups, parts};
        const double time = finish_time(sizes, blocking, kernel, cpu);
        if (time >= best_time) continue;
        best = blocking;
        best_time = time;
      }
    }
  }
  return best;
}

}  // namespace kiln::kernels
