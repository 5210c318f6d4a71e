#include "kernels/resample/separable.h"

#include <array>
#include <numeric>

namespace kiln::kernels {
namespace {

AxisMap absent_axis() { return {1, {0, 1}, {0}}; }
bool is_absent(const AxisMap& map) { return map.extent == 1 && map.size() == 1 && map.is_selection(); }

}  // namespace

bool AxisMap::is_selection() const {
  return weights.empty() &&
         std::ranges::adjacent_find(starts, [](int64_t a, int64_t b) { return b != a + 1; }) == starts.end();
}

AxisMap AxisMap::transposed() const {
  AxisMap result{size(), Sizes(extent + 1), indices, weights};
  for (int64_t index : indices) ++result.starts[index + 1];
  std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
  Sizes next = result.starts;
  for (int64_t row = 0; row < size(); ++row) {
    for (int64_t k = starts[row]; k < starts[row + 1]; ++k) {
      const int64_t place = next[indices[k]]++;
      result.indices[place] = row;
      if (!weights.empty()) result.weights[place] = weights[k];
    }
  }
  return result;
}

// Over [planes, rows, columns, channels]. Rows are counted through all the planes.
class SeparableFilter::Pass {
 public:
  Pass(int64_t planes, AxisMap rows, AxisMap columns, int64_t channels, ScratchPlan& scratch, const CpuContext& cpu)
      : cpu_(cpu),
        rows_(std::move(rows)),
        columns_(std::move(columns)),
        channels_(channels),
        row_count_(planes * rows_.size()),
        from_width_(columns_.extent * channels),
        to_width_(columns_.size() * channels),
        copies_rows_(rows_.is_selection()),
        zero_(copies_rows_ && columns_.is_selection() ? -0.0F : 0.0F),
        method_(choose_method()) {
    const int64_t lanes = cpu.micro->lanes;
    const int64_t fitting = l2_floats() / 4 / std::max<int64_t>(from_width_ + to_width_, 1);
    turned_rows_ = fitting >= 4 * lanes ? 4 * lanes : lanes;
    block_rows_ = method_ == Method::Picks ? kPickedRows : turned_rows_;
    if (method_ == Method::Picks) list_picks();
    if (method_ == Method::ByRow) held_ = scratch.add(from_width_, cpu.threads());
    if (method_ == Method::RowsFirst) held_ = scratch.add(block_rows_ * from_width_, cpu.threads());
    if (method_ == Method::ColumnsFirst) {
      // The rows that neighbouring blocks share are filtered twice, so blocks are long.
      block_rows_ = std::min(2 * turned_rows_ * rows_.size() / rows_.extent, divide_up(row_count_, cpu.threads()));
      held_ = scratch.add(find_rows_read() * to_width_, cpu.threads());
    }
    if (method_ == Method::RowsFirst || method_ == Method::ColumnsFirst)
      turned_ = scratch.add(turned_rows_ * (from_width_ + to_width_), cpu.threads());
  }

  void run(const float* x, float* y, std::byte* scratch) const {
    const int64_t block = method_ == Method::ByRow ? 1 : block_rows_;
    const double cycles = static_cast<double>(row_count_) * static_cast<double>(from_width_ + to_width_) / 2;
    cpu_.split(divide_up(row_count_, block), cycles, [&](Range range, int thread) {
      for (int64_t first = range.begin * block; first < range.end * block; first += block) {
        run_block(x, {first, std::min(first + block, row_count_)}, y + first * to_width_, held_.in(scratch, thread),
                  turned_.in(scratch, thread));
      }
    });
  }

 private:
  /// By row, vectors run along the channels. Picks permute within vectors. The other two transpose some rows, so that
  /// vectors run across those.
  enum class Method : uint8_t { ByRow, Picks, RowsFirst, ColumnsFirst };

  static constexpr int64_t kPickedRows = 32;

  Method choose_method() const {
    const int64_t lanes = cpu_.micro->lanes;
    if (channels_ >= lanes) return Method::ByRow;
    if (copies_rows_ && columns_.is_selection() && std::min(from_width_, to_width_) >= lanes &&
        from_width_ <= INT32_MAX)
      return Method::Picks;
    if (row_count_ <= 2) return Method::ByRow;
    return rows_.size() > rows_.extent && rows_.extent > 0 ? Method::ColumnsFirst : Method::RowsFirst;
  }

  void list_picks() {
    const int64_t lanes = cpu_.micro->lanes;
    for (int64_t first = 0; first < to_width_; first += lanes) {
      for (int64_t at = std::min(first, to_width_ - lanes), end = at + lanes; at < end; ++at)
        picks_.push_back(static_cast<int32_t>(columns_.indices[at / channels_] * channels_ + at % channels_));
      const auto own = picks_.end() - lanes;
      const auto window = std::min(*std::min_element(own, picks_.end()), static_cast<int32_t>(from_width_ - lanes));
      const bool fits = *std::max_element(own, picks_.end()) < window + lanes;
      windows_.push_back(fits ? window : -1);
      for (auto pick = own; fits && pick != picks_.end(); ++pick) *pick -= window;
    }
  }

  // Returns the most that any block reads.
  int64_t find_rows_read() {
    rows_read_.assign(rows_.size(), {rows_.extent, 0});
    for (int64_t row = 0; row < rows_.size(); ++row) {
      for (int64_t k = rows_.starts[row]; k < rows_.starts[row + 1]; ++k)
        rows_read_[row] = {std::min(rows_read_[row].begin, rows_.indices[k]),
                           std::max(rows_read_[row].end, rows_.indices[k] + 1)};
      if (row > 0) rows_read_[row].end = std::max(rows_read_[row].end, rows_read_[row - 1].end);
    }
    for (int64_t row = rows_.size() - 1; row > 0; --row)
      rows_read_[row - 1].begin = std::min(rows_read_[row - 1].begin, rows_read_[row].begin);
    int64_t most = 0;
    for (int64_t first = 0; first < row_count_; first += block_rows_)
      most = std::max(most, read_by({first, std::min(first + block_rows_, row_count_)}).size());
    return most;
  }

  Range read_by(Range rows) const {
    const int64_t last = rows.end - 1;
    return {plane_start(rows.begin) + rows_read_[rows.begin % rows_.size()].begin,
            plane_start(last) + rows_read_[last % rows_.size()].end};
  }

  int64_t plane_start(int64_t row) const { return row / rows_.size() * rows_.extent; }

  void apply(const AxisMap& map, Range positions, const float* x, float* y, int64_t width) const {
    cpu_.micro->lookups->sparse_rows({map.starts.data() + positions.begin,
                                      map.indices.data(),
                                      map.weights.empty() ? nullptr : map.weights.data(),
                                      positions.size(),
                                      {x, width},
                                      {y, width},
                                      width,
                                      zero_});
  }

  // `x` holds the rows from `first_held` on.
  void filter_rows(const float* x, int64_t first_held, Range rows, float* y, int64_t width) const {
    for (int64_t row = rows.begin; row < rows.end;) {
      const int64_t place = row % rows_.size();
      const int64_t count = std::min(rows.end - row, rows_.size() - place);
      apply(rows_, {place, place + count}, x + (plane_start(row) - first_held) * width, y + (row - rows.begin) * width,
            width);
      row += count;
    }
  }

  void filter_columns(const float* x, int64_t rows, float* y, float* turned) const {
    for (int64_t first = 0; first < rows; first += turned_rows_) {
      const int64_t count = std::min(turned_rows_, rows - first);
      const int64_t padded = round_up(count, cpu_.micro->lanes);
      float* filtered = turned + padded * from_width_;
      cpu_.micro->copy_block({x + first * from_width_, 1, from_width_, from_width_, count, turned, padded, true});
      apply(columns_, {0, columns_.size()}, turned, filtered, channels_ * padded);
      cpu_.micro->copy_block({filtered, 1, padded, count, to_width_, y + first * to_width_, to_width_});
    }
  }

  void pick(const float* x, Range rows, float* y) const {
    std::array<int64_t, kPickedRows> offsets{};
    for (int64_t i = 0, place = rows.begin % rows_.size(), start = plane_start(rows.begin); i < rows.size(); ++i) {
      offsets[i] = (start + rows_.indices[place]) * from_width_;
      if (++place < rows_.size()) continue;
      place = 0;
      start += rows_.extent;
    }
    cpu_.micro->lookups->select_columns(
        {windows_.data(), picks_.data(), {x, 0, offsets.data()}, {y, to_width_}, rows.size(), to_width_});
  }

  void run_block(const float* x, Range rows, float* y, float* held, float* turned) const {
    if (method_ == Method::Picks) return pick(x, rows, y);
    if (method_ == Method::ColumnsFirst) {
      const Range read = read_by(rows);
      filter_columns(x + read.begin * from_width_, read.size(), held, turned);
      return filter_rows(held, read.begin, rows, y, to_width_);
    }
    if (is_absent(columns_)) return filter_rows(x, 0, rows, y, to_width_);
    const float* from = held;
    if (is_absent(rows_) || (copies_rows_ && rows.size() == 1)) {
      from = x + (plane_start(rows.begin) + rows_.indices[rows.begin % rows_.size()]) * from_width_;
    } else {
      filter_rows(x, 0, rows, held, from_width_);
    }
    method_ == Method::ByRow ? apply(columns_, {0, columns_.size()}, from, y, channels_)
                             : filter_columns(from, rows.size(), y, turned);
  }

  CpuContext cpu_;
  AxisMap rows_;
  AxisMap columns_;
  int64_t channels_;
  int64_t row_count_;
  int64_t from_width_;
  int64_t to_width_;
  bool copies_rows_;
  float zero_;
  Method method_;
  int64_t turned_rows_;
  int64_t block_rows_;
  /// For each row of a plane, the first that it or a later one reads, and the end of what it or an earlier one does.
  std::vector<Range> rows_read_;
  std::vector<int32_t> windows_;
  std::vector<int32_t> picks_;
  Area<> held_;
  Area<> turned_;
};

SeparableFilter::SeparableFilter(Sizes shape, std::vector<std::optional<AxisMap>> maps, const CpuContext& cpu) {
  const auto count = [&](int64_t first, int64_t end) {
    return element_count({shape.begin() + first, shape.begin() + end});
  };
  for (int64_t axis = std::ssize(shape); axis-- > 0;) {
    if (!maps[axis]) continue;
    if (!passes_.empty()) between_.push_back(scratch_.add(element_count(shape)));
    const int64_t channels = count(axis + 1, std::ssize(shape));
    shape[axis] = maps[axis]->size();
    if (axis > 0 && maps[axis - 1]) {
      --axis;
      shape[axis] = maps[axis]->size();
      passes_.emplace_back(count(0, axis), *std::move(maps[axis]), *std::move(maps[axis + 1]), channels, scratch_, cpu);
    } else if (channels >= cpu.micro->lanes) {
      passes_.emplace_back(count(0, axis), *std::move(maps[axis]), absent_axis(), channels, scratch_, cpu);
    } else {
      passes_.emplace_back(count(0, axis), absent_axis(), *std::move(maps[axis]), channels, scratch_, cpu);
    }
  }
}

SeparableFilter::~SeparableFilter() = default;

void SeparableFilter::run(const float* x, float* y, std::byte* scratch) const {
  for (size_t i = 0; i < passes_.size(); ++i) {
    float* to = i < between_.size() ? between_[i].in(scratch) : y;
    passes_[i].run(x, to, scratch);
    x = to;
  }
}

}  // namespace kiln::kernels
