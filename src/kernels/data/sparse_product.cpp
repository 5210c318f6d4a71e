#include "kernels/data/sparse_product.h"

#include <cmath>
#include <numeric>

namespace kiln::kernels {

SparseProduct::SparseProduct(const SparseShape& shape, const CpuContext& cpu)
    : shape_(shape),
      cpu_(cpu),
      starts_(scratch_.add<int64_t>(shape.rows + 2)),
      sources_(scratch_.add<int64_t>(shape.entries)),
      weights_(scratch_.add(shape.entries)) {}

// A counting sort, which keeps the order of each row's terms.
bool SparseProduct::group_by_target(SparseEntries& entries, std::byte* scratch) const {
  int64_t* starts = starts_.in(scratch);
  const int64_t* targets = entries.targets;
  const int64_t* end = targets + shape_.entries;
  if (std::is_sorted(targets, end)) {
    const int64_t* at = targets;
    for (int64_t row = 0; row <= shape_.rows; ++row) {
      while (at != end && *at < row) ++at;
      starts[row] = at - targets;
    }
    return at == end;
  }
  std::fill_n(starts, shape_.rows + 2, 0);
  for (const int64_t* at = targets; at != end; ++at) {
    if (*at >= shape_.rows) return false;
    if (*at >= 0) ++starts[*at + 2];
  }
  std::partial_sum(starts, starts + shape_.rows + 2, starts);
  int64_t* sources = sources_.in(scratch);
  float* weights = entries.weights != nullptr ? weights_.in(scratch) : nullptr;
  for (int64_t k = 0, count = shape_.entries; k < count; ++k) {
    if (targets[k] < 0) continue;
    const int64_t place = starts[targets[k] + 1]++;
    sources[place] = entries.sources[k];
    if (weights != nullptr) weights[place] = entries.weights[k];
  }
  entries = {sources, nullptr, weights};
  return true;
}

bool SparseProduct::run(const float* table, SparseEntries entries, float* result, std::byte* scratch) const {
  const auto is_beyond = [limit = shape_.table_rows](int64_t source) { return source >= limit; };
  if (std::any_of(entries.sources, entries.sources + shape_.entries, is_beyond)) return false;
  int64_t* starts = starts_.in(scratch);
  if (entries.targets == nullptr) {
    for (int64_t row = 0, each = shape_.entries / shape_.rows; row <= shape_.rows; ++row) starts[row] = row * each;
  } else if (!group_by_target(entries, scratch)) {
    return false;
  }
  const int64_t columns = shape_.columns;
  const bool is_far = shape_.table_rows * columns > l2_floats();
  const double cycles = static_cast<double>(shape_.entries + shape_.rows) * (static_cast<double>(columns) / 4 + 4);
  cpu_.split(shape_.rows, cycles, [&](Range rows, int) {
    cpu_.micro->lookups->sparse_rows({starts + rows.begin,
                                      entries.sources,
                                      entries.weights,
                                      rows.size(),
                                      {table, shape_.table_stride},
                                      {result + rows.begin * columns, columns},
                                      columns,
                                      shape_.keeps_largest ? -HUGE_VALF : 0,
                                      is_far,
                                      shape_.keeps_largest});
  });
  return true;
}

}  // namespace kiln::kernels
