#include "kernels/linalg/small_products.h"

#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {

SmallProducts::SmallProducts(SmallProductShape shape, const CpuContext& cpu) : shape_(std::move(shape)), cpu_(cpu) {
  LoopNest& batch = shape_.batch;
  batch = batch.merged(1);
  // The lanes run along the longest axis, unless the last is long enough.
  const auto longest = batch.sizes.back() >= 4 * cpu.micro->lanes
                           ? std::ssize(batch.sizes) - 1
                           : std::ranges::max_element(batch.sizes) - batch.sizes.begin();
  std::swap(batch.sizes[longest], batch.sizes.back());
  for (Sizes& strides : batch.strides) std::swap(strides[longest], strides.back());
  const int64_t elements = (shape_.rows + shape_.columns) * shape_.depth + shape_.rows * shape_.columns;
  elements_ = scratch_.add(elements * cpu.micro->lanes, cpu.threads());
}

void SmallProducts::run(const float* a, const float* b, float* c, std::byte* scratch) const {
  const Microkernels& micro = *cpu_.micro;
  const int64_t lanes = micro.lanes;
  const int64_t rows = shape_.rows;
  const int64_t depth = shape_.depth;
  const int64_t columns = shape_.columns;
  const int64_t count = element_count(shape_.batch.sizes);
  const auto step = [&](size_t array) { return shape_.batch.strides[array].back(); };
  cpu_.split(count, static_cast<double>(count * (40 + rows * depth * columns)) / 4, [&](Range range, int thread) {
    float* left = elements_.in(scratch, thread);
    float* right = left + rows * depth * lanes;
    float* result = right + depth * columns * lanes;
    const auto matrix = [&](const float* first, int64_t height, int64_t width, bool is_by_rows) {
      return is_by_rows ? Pixels<const float>{first, width * lanes, lanes}
                        : Pixels<const float>{first, lanes, height * lanes};
    };
    const LaneProduct product{matrix(left, rows, depth, shape_.a_is_by_rows),
                              matrix(right, depth, columns, shape_.b_is_by_rows),
                              result,
                              rows,
                              columns,
                              depth};
    for_each_run<3>(shape_.batch, range, [&](const auto& at, int64_t length) {
      for (int64_t first = 0; first < length; first += lanes) {
        const int64_t used = std::min(lanes, length - first);
        micro.copy_block({a + at[0] + first * step(0), 1, step(0), rows * depth, used, left, lanes, true});
        micro.copy_block({b + at[1] + first * step(1), 1, step(1), depth * columns, used, right, lanes, true});
        micro.linalg->multiply_lanes(product);
        micro.copy_block({result, 1, lanes, used, rows * columns, c + at[2] + first * step(2), step(2)});
      }
    });
  });
}

}  // namespace kiln::kernels
