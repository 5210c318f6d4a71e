#include "kernels/elementwise/fused_loop.h"

#include <utility>

#include "core/elements.h"

namespace kiln::kernels {
namespace {

// A few buffers of this size fit in L1, and one is long enough to dwarf the work of setting it up.
constexpr int64_t kBufferFloats = 1024;
// Sums are float32 for this many terms, and float64 from there on.
constexpr int64_t kMaxFloatTerms = 64;
constexpr int64_t kMaxPeriod = 4096;
// A task spreads its own copy of each periodic row, which this many rows pay for.
constexpr int64_t kMinTaskRows = 32;

}  // namespace

// One thread's walk over a run of blocks.
class FusedLoop::Worker {
 public:
  Worker(const FusedLoop& loop, void* const* arrays, std::byte* scratch, int64_t task, int thread)
      : loop_(loop),
        formula_(loop.formula_),
        micro_(*loop.cpu_.micro),
        arrays_(arrays),
        scratch_(scratch),
        task_(task),
        places_(loop.places_.in(scratch, thread)),
        steps_(loop.bound_steps_.in(scratch, thread)),
        starts_(loop.starts_.in(scratch, thread)),
        loaded_(loop.loaded_.in(scratch, thread)),
        streams_(loop.streams_.in(scratch, thread)) {
    for (size_t i = 0; i < loop.place_offsets_.size(); ++i) {
      places_[i] = {loop.buffers_.in(scratch, thread) + loop.place_offsets_[i], Motion::Fixed};
    }
    std::fill_n(loaded_, formula_.inputs, nullptr);
    for (size_t i = 0; i < formula_.constants.size(); ++i)
      fill(places_[formula_.inputs + i].first, formula_.constants[i]);
    for (const Array& array : loop.arrays_) {
      std::fill_n(array.totals.in(scratch, task), array.sum_count, 0.0);
      if (array.access != Access::Scalar) {
        places_[array.place].motion = array.access == Access::Periodic ? Motion::Periodic : Motion::Linear;
      }
    }
  }

  void run(Range range) {
    const int64_t across = divide_up(loop_.columns(), loop_.block_columns_);
    const int64_t down = divide_up(loop_.rows(), loop_.block_rows_);
    Block block{range.begin / across / down, range.begin / across % down * loop_.block_rows_,
                range.begin % across * loop_.block_columns_, 0, 0};
    for (int64_t index = range.begin; index < range.end; ++index) {
      if (index == range.begin || (block.row == 0 && block.column == 0)) enter_plane(block.plane);
      block.rows = std::min(loop_.block_rows_, loop_.rows() - block.row);
      block.columns = std::min(loop_.block_columns_, loop_.columns() - block.column);
      run_block(block);
      block.column = block.column + block.columns == loop_.columns() ? 0 : block.column + block.columns;
      if (block.column == 0) block.row = block.row + block.rows == loop_.rows() ? 0 : block.row + block.rows;
      if (block.column == 0 && block.row == 0) ++block.plane;
    }
  }

 private:
  static int64_t width_of(const Array& array) {
    if (array.sums) return sizeof(double);
    return array.dtype == DType::Float32 ? kFloatBytes : size_of(array.dtype);
  }

  static bool is_dense_half(const Array& array) { return is_half(array.dtype) && array.column_stride == 1; }

  void fill(float* to, float number) const { micro_.copy_block({&number, 0, 0, 1, loop_.group(), to, 0}); }

  void enter_plane(int64_t plane) {
    const LoopNest& nest = loop_.nest_;
    for (size_t i = 0; i < loop_.arrays_.size(); ++i) {
      const Array& array = loop_.arrays_[i];
      void* base = array.sums ? array.totals.in(scratch_, task_) : arrays_[i];
      starts_[i] = static_cast<std::byte*>(base) +
                   offset_at(plane, nest.sizes, nest.strides[i], nest.sizes.size() - 2) * width_of(array);
    }
  }

  std::byte* address(size_t index, const Block& block) const {
    const Array& array = loop_.arrays_[index];
    return starts_[index] + (block.row * array.row_stride + block.column * array.column_stride) * width_of(array);
  }

  // Whole rows that cover a period and the group past it.
  int64_t periodic_rows() const { return divide_up(loop_.period_ + loop_.group(), loop_.columns()); }

  void load(size_t index, const Block& block) {
    const Array& array = loop_.arrays_[index];
    const std::byte* from = address(index, block);
    if (array.access != Access::Buffered && std::exchange(loaded_[index], from) == from) return;
    float* to = places_[array.place].first;
    if (array.access == Access::Scalar) {
      read_elements(array.dtype, from, 0, 1, to);
      return fill(to, *to);
    }
    const int64_t rows = array.access == Access::Periodic ? periodic_rows() : block.rows;
    if (array.dtype == DType::Float32) {
      return micro_.copy_block({reinterpret_cast<const float*>(from), array.row_stride, array.column_stride, rows,
                                block.columns, to, block.columns});
    }
    if (is_dense_half(array))
      return micro_.widen_block(
          {format_of(array.dtype), {from, array.row_stride}, rows, block.columns, {to, block.columns}});
    for (int64_t row = 0; row < rows; ++row) {
      read_elements(array.dtype, from + row * array.row_stride * width_of(array), array.column_stride, block.columns,
                    to + row * block.columns);
    }
  }

  void add_to_totals(const Array& array, const float* values, double* totals, const Block& block) const {
    if (array.access == Access::Scalar) return micro_.add_row_sums(values, 1, loop_.group(), totals, 0);
    if (array.access == Access::Periodic) return micro_.add_column_sums(values, periodic_rows(), block.columns, totals);
    if (array.column_stride == 0)
      return micro_.add_row_sums(values, block.rows, block.columns, totals, array.row_stride);
    if (array.row_stride == 0) return micro_.add_column_sums(values, block.rows, block.columns, totals);
    micro_.add_column_sums(values, 1, block.rows * block.columns, totals);
  }

  void store(size_t index, const Block& block) const {
    const Array& array = loop_.arrays_[index];
    const float* values = places_[array.place].first;
    std::byte* to = address(index, block);
    if (array.sums) return add_to_totals(array, values, reinterpret_cast<double*>(to), block);
    if (array.dtype == DType::Float32 && array.column_stride == 1) {
      return micro_.copy_block(
          {values, block.columns, 1, block.rows, block.columns, reinterpret_cast<float*>(to), array.row_stride});
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      std::byte* line = to + row * array.row_stride * width_of(array);
      if (is_dense_half(array)) {
        micro_.narrow_row(format_of(array.dtype), values + row * block.columns, block.columns, line);
      } else {
        write_elements(values + row * block.columns, block.columns, array.dtype, line, array.column_stride);
      }
    }
  }

  void run_block(const Block& block) {
    int64_t streams = 0;
    for (int i = 0; i < std::ssize(loop_.arrays_); ++i) {
      const Array& array = loop_.arrays_[i];
      float*& first = places_[array.place].first;
      if (array.access == Access::InPlace) {
        first = reinterpret_cast<float*>(address(i, block));
        if (std::find(streams_, streams_ + streams, first) == streams_ + streams) streams_[streams++] = first;
      } else if (i < formula_.inputs) {
        load(i, block);
      } else if (array.sums && array.access != Access::Buffered) {
        std::fill_n(first, array.access == Access::Scalar ? loop_.group() : periodic_rows() * block.columns, 0.0F);
      }
    }
    for (size_t i = 0; i < loop_.steps_.size(); ++i) {
      const auto& [code, places] = loop_.steps_[i];
      steps_[i] = {code, {places_[places[0]], places_[places[1]]}};
    }
    micro_.run_formula({steps_, block.rows * block.columns, loop_.period_, streams_, streams});
    for (size_t i = formula_.inputs; i < loop_.arrays_.size(); ++i) {
      if (loop_.arrays_[i].access != Access::InPlace) store(i, block);
    }
  }

  const FusedLoop& loop_;
  const Formula& formula_;
  const Microkernels& micro_;
  void* const* arrays_;
  std::byte* scratch_;
  int64_t task_;
  FormulaOperand* places_;
  FormulaStep* steps_;
  std::byte** starts_;
  const std::byte** loaded_;
  float** streams_;
};

FusedLoop::FusedLoop(Formula formula, const Sizes& sizes, const std::vector<LoopArray>& arrays, const CpuContext& cpu)
    : formula_(std::move(formula)), cpu_(cpu), nest_{sizes, {}} {
  for (const LoopArray& array : arrays) nest_.strides.push_back(array.strides);
  nest_ = nest_.merged(2);
  for (int i = 0; i < std::ssize(arrays); ++i) {
    const int output = i - formula_.inputs;
    arrays_.push_back({.dtype = arrays[i].dtype,
                       .row_stride = *(nest_.strides[i].end() - 2),
                       .column_stride = nest_.strides[i].back(),
                       .sums = output >= 0 && formula_.outputs[output].sums,
                       .place = output < 0 ? i : formula_.value_count() + output});
  }
  period_ = columns() > kMaxPeriod ? group() : round_up(group(), std::max<int64_t>(columns(), 1));
  tasks_ = count_tasks();
  if (tasks_ > 0) {
    const int64_t own = divide_up(element_count(sizes), tasks_);
    const int64_t even = divide_up(own, divide_up(own, kMaxFloatTerms * period_));
    if (cut_into_blocks(round_up(even, even > columns() ? columns() : group()))) cut_into_blocks(kBufferFloats);
    tasks_ = std::min(tasks_, blocks_);
  }
  lay_out_places();
}

// Each task has its own totals, added in order afterwards, so the sums do not depend on which thread ran what.
int64_t FusedLoop::count_tasks() {
  const int64_t count = element_count(nest_.sizes);
  int64_t totals = 0;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (!arrays_[i].sums) continue;
    arrays_[i].sum_count = 1;
    for (size_t axis = 0; axis < nest_.sizes.size(); ++axis) {
      if (nest_.strides[i][axis] != 0) arrays_[i].sum_count *= nest_.sizes[axis];
    }
    totals += arrays_[i].sum_count;
  }
  if (count == 0) return 0;
  const auto steps = static_cast<double>(formula_.instructions.size() + 2 * arrays_.size());
  int64_t most = std::max<int64_t>(count / period_ / kMinTaskRows / cpu_.threads(), 1) * cpu_.threads();
  if (totals > 0) most = std::clamp<int64_t>(count / totals / 4, 1, cpu_.threads());
  return cpu_.tasks_for(most, static_cast<double>(count) * steps / cpu_.micro->lanes);
}

bool FusedLoop::cut_into_blocks(int64_t most_floats) {
  block_columns_ = std::min(columns(), most_floats);
  block_rows_ = std::min(rows(), most_floats / block_columns_);
  blocks_ = element_count(nest_.sizes) / (rows() * columns()) * divide_up(rows(), block_rows_) *
            divide_up(columns(), block_columns_);
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    Array& array = arrays_[i];
    const bool may_repeat = i < formula_.inputs || array.sums;
    const bool is_dense =
        (array.column_stride == 1 || columns() == 1) && (array.row_stride == columns() || block_rows_ == 1);
    array.access = Access::Buffered;
    if (is_dense && array.dtype == DType::Float32 && !array.sums) {
      array.access = Access::InPlace;
    } else if (may_repeat && array.column_stride == 0 && (array.row_stride == 0 || block_rows_ == 1)) {
      array.access = Access::Scalar;
    } else if (may_repeat && array.row_stride == 0 && block_rows_ > 1 && columns() <= kMaxPeriod) {
      array.access = Access::Periodic;
    }
  }
  return std::ranges::count(arrays_, Access::Buffered, &Array::access) > 0;
}

void FusedLoop::lay_out_places() {
  Sizes floats(formula_.value_count() + 2 * formula_.outputs.size(), group());
  std::vector<Delivery> deliveries;
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    Array& array = arrays_[i];
    array.totals = scratch_.add<double>(array.sum_count, tasks_);
    if (array.access == Access::Buffered) floats[array.place] = block_rows_ * block_columns_;
    if (array.access == Access::Periodic) floats[array.place] = round_up(period_ + group(), columns());
    if (i < formula_.inputs) continue;
    deliveries.push_back(array.access == Access::InPlace ? Delivery::Shared : Delivery::Stored);
    if (array.sums && array.access != Access::Buffered) deliveries.back() = Delivery::Summed;
  }
  steps_ = write_steps(formula_, deliveries, *cpu_.micro);

  int64_t total = 0;
  for (int64_t size : floats) {
    place_offsets_.push_back(total);
    // An odd count of lines keeps buffers from sharing the low address bits that loads and stores are matched by.
    total += round_up(size, kMaxLanes) | (size > group() ? kMaxLanes : 0);
  }
  const int threads = cpu_.threads();
  buffers_ = scratch_.add(total, threads);
  places_ = scratch_.add<FormulaOperand>(std::ssize(floats), threads);
  bound_steps_ = scratch_.add<FormulaStep>(std::ssize(steps_), threads);
  starts_ = scratch_.add<std::byte*>(std::ssize(arrays_), threads);
  loaded_ = scratch_.add<const std::byte*>(formula_.inputs, threads);
  streams_ = scratch_.add<float*>(std::ssize(arrays_), threads);
}

void FusedLoop::write_sums(void* const* arrays, std::byte* scratch) const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& array = arrays_[i];
    for (int64_t index = 0; index < array.sum_count; ++index) {
      double total = 0;
      for (int64_t task = 0; task < tasks_; ++task) total += array.totals.in(scratch, task)[index];
      static_cast<float*>(arrays[i])[index] = static_cast<float>(total);
    }
  }
}

void FusedLoop::run(void* const* arrays, std::byte* scratch) const {
  cpu_.pool.run(tasks_, [&](int64_t task, int thread) {
    Worker(*this, arrays, scratch, task, thread).run(share(blocks_, tasks_, task));
  });
  write_sums(arrays, scratch);
}

}  // namespace kiln::kernels
