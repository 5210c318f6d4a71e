#include "kernels/linalg/distances.h"

namespace kiln::kernels {
namespace {

double cycles_of(const DistanceShape& shape) {
  return static_cast<double>(shape.batch * shape.rows) * static_cast<double>(shape.others) *
         static_cast<double>(shape.depth + 2) / 8;
}

}  // namespace

void find_distances(const DistanceShape& shape, bool is_condensed, const float* rows, const float* others,
                    float* distances, const CpuContext& cpu) {
  // A strip of the others stays in L1 while some rows pass over it.
  constexpr int64_t kStripFloats = 4096;
  constexpr int64_t kRows = 16;
  const int64_t strip = round_up(divide_up(kStripFloats, shape.depth + 1), 8 * cpu.micro->lanes);
  const int64_t blocks = divide_up(shape.rows, kRows);
  const int64_t count = shape.others;
  cpu.split(shape.batch * blocks, cycles_of(shape), [&](Range range, int) {
    for (int64_t block = range.begin; block < range.end; ++block) {
      const int64_t set = block / blocks;
      const Range own{block % blocks * kRows, std::min((block % blocks + 1) * kRows, shape.rows)};
      for (int64_t first = is_condensed ? own.begin : 0; first < count; first += strip) {
        for (int64_t row = own.begin; row < own.end; ++row) {
          const Range columns{is_condensed ? std::max(first, row + 1) : first, std::min(first + strip, count)};
          const int64_t start = is_condensed ? row * (2 * count - 3 - row) / 2 - 1 : (set * shape.rows + row) * count;
          cpu.micro->linalg->distance_row({shape.norm,
                                           rows + (set * shape.rows + row) * shape.depth,
                                           {others + set * shape.depth * count + columns.begin, count},
                                           shape.depth,
                                           columns.size(),
                                           distances + (start + columns.begin)});
        }
      }
    }
  });
}

void find_distance_gradient(const DistanceShape& shape, const float* rows, const float* others, const float* factors,
                            const float* distances, float* gradient, const CpuContext& cpu) {
  const int64_t strip = 8 * cpu.micro->lanes;
  const int64_t strips = divide_up(shape.rows, strip);
  cpu.split(shape.batch * strips * shape.depth, 2 * cycles_of(shape), [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t coordinate = i % shape.depth;
      const int64_t first = i / shape.depth % strips * strip;
      const int64_t set = i / shape.depth / strips;
      const int64_t own = (set * shape.depth + coordinate) * shape.rows + first;
      const int64_t pairs = set * shape.others * shape.rows + first;
      cpu.micro->linalg->distance_gradient_row({shape.norm,
                                                rows + own,
                                                {others + set * shape.others * shape.depth + coordinate, shape.depth},
                                                factors + pairs,
                                                distances + pairs,
                                                shape.rows,
                                                shape.others,
                                                std::min(strip, shape.rows - first),
                                                gradient + own});
    }
  });
}

}  // namespace kiln::kernels
