#include "kernels/elementwise/fused_loop.h"

#include <utility>

#include "core/elements.h"

namespace kiln::kernels {
namespace {

// A few buffers of this size fit in L1, and one is long enough to dwarf the work of setting it up.
constexpr int64_t kBufferFloats = 1024;
// Sums are float32 for this many terms, and float64 from there on.
constexpr int64_t kMaxFloatTerms = 64;
constexpr int64_t kMaxRowsSummedInPlace = 32;
constexpr int64_t kMaxPeriod = 4096;
// What a logarithm or a sine costs, in additions.
constexpr double kLongFunctionSteps = 16;
// A task spreads its own copy of each periodic row, which this many rows pay for.
constexpr int64_t kMinTaskRows = 32;
// From this many sums on, a total for each in each task would not stay in cache.
constexpr int64_t kMinOwnedSums = 2048;

}  // namespace

// One thread's walk over a run of blocks.
template <class Real>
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
      fill(buffer(formula_.inputs + i), static_cast<Real>(formula_.constants[i]));
    for (const Array& array : loop.arrays_) {
      std::fill_n(array.totals.in(scratch, task), array.sum_count, 0.0);
      if (array.access != Access::Scalar) {
        places_[array.place].motion = array.access == Access::Periodic ? Motion::Periodic : Motion::Linear;
      }
    }
  }

  void run(Range range) {
    const int64_t across = loop_.blocks_across();
    const int64_t down = loop_.blocks_down();
    const bool goes_down = loop_.owned_ == OwnedSums::AlongRows;
    const int64_t first = range.begin % (across * down);
    Block block{range.begin / across / down, (goes_down ? first % down : first / across) * loop_.block_rows_,
                (goes_down ? first / down : first % across) * loop_.block_columns_, 0, 0};
    // Each says whether it came round to the start.
    const auto step_across = [&] {
      block.column = block.column + block.columns == loop_.columns() ? 0 : block.column + block.columns;
      return block.column == 0;
    };
    const auto step_down = [&] {
      block.row = block.row + block.rows == loop_.rows() ? 0 : block.row + block.rows;
      return block.row == 0;
    };
    for (int64_t index = range.begin; index < range.end; ++index) {
      if (index == range.begin || (block.row == 0 && block.column == 0)) enter_plane(block.plane);
      block.rows = std::min(loop_.block_rows_, loop_.rows() - block.row);
      block.columns = std::min(loop_.block_columns_, loop_.columns() - block.column);
      run_block(block);
      if (goes_down ? step_down() && step_across() : step_across() && step_down()) ++block.plane;
    }
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<Real, float>;
  static constexpr int kSum = static_cast<int>(ReductionOp::Sum);

  bool has_shared_totals(const Array& array) const { return array.sums && loop_.owned_ == OwnedSums::None; }

  int64_t width_of(const Array& array) const {
    if (has_shared_totals(array)) return sizeof(double);
    return array.dtype == DType::Float32 ? kFloatBytes : size_of(array.dtype);
  }

  static bool is_dense_half(const Array& array) { return is_half(array.dtype) && array.column_stride == 1; }

  Real* buffer(size_t place) const { return reinterpret_cast<Real*>(places_[place].first); }

  void fill(Real* to, Real number) const {
    if constexpr (kIsFloat) return micro_.copy_block({&number, 0, 0, 1, loop_.group(), to, 0});
    std::fill_n(to, loop_.group(), number);
  }

  void enter_plane(int64_t plane) {
    const LoopNest& nest = loop_.nest_;
    for (size_t i = 0; i < loop_.arrays_.size(); ++i) {
      const Array& array = loop_.arrays_[i];
      void* base = has_shared_totals(array) ? array.totals.in(scratch_, task_) : arrays_[i];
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
    Real* to = buffer(array.place);
    if (array.access == Access::Scalar) {
      read_elements(array.dtype, from, 0, 1, to);
      return fill(to, *to);
    }
    const int64_t rows = array.access == Access::Periodic ? periodic_rows() : block.rows;
    if constexpr (kIsFloat) {
      if (array.dtype == DType::Float32) {
        return micro_.copy_block({reinterpret_cast<const float*>(from), array.row_stride, array.column_stride, rows,
                                  block.columns, to, block.columns});
      }
      if (is_dense_half(array))
        return micro_.widen_block(
            {format_of(array.dtype), {from, array.row_stride}, rows, block.columns, {to, block.columns}});
    }
    for (int64_t row = 0; row < rows; ++row) {
      read_elements(array.dtype, from + row * array.row_stride * width_of(array), array.column_stride, block.columns,
                    to + row * block.columns);
    }
  }

  void add_row_sums(const Real* values, int64_t rows, int64_t columns, double* totals, int64_t step) const {
    if constexpr (kIsFloat) return micro_.add_row_sums(values, rows, columns, totals, step);
    for (int64_t row = 0; row < rows; ++row)
      micro_.float64.reduce_rows[kSum]({values + row * columns, 1, columns, 0, totals + row * step});
  }

  void add_column_sums(const Real* values, int64_t rows, int64_t columns, double* totals) const {
    if constexpr (kIsFloat) return micro_.add_column_sums(values, rows, columns, totals);
    micro_.float64.reduce_columns[kSum]({values, rows, columns, columns, totals});
  }

  void add_to_totals(const Array& array, double* totals, const Block& block) const {
    const Real* values = buffer(array.place);
    if (array.access == Access::Scalar) return add_row_sums(values, 1, loop_.group(), totals, 0);
    if (array.access == Access::Periodic) return add_column_sums(values, periodic_rows(), block.columns, totals);
    if (array.column_stride == 0) return add_row_sums(values, block.rows, block.columns, totals, array.row_stride);
    if (array.row_stride == 0) return add_column_sums(values, block.rows, block.columns, totals);
    add_column_sums(values, 1, block.rows * block.columns, totals);
  }

  void add_to_owned_sums(const Array& array, std::byte* result, const Block& block) const {
    double* totals = array.totals.in(scratch_, task_);
    add_to_totals(array, totals, block);
    const bool along_rows = loop_.owned_ == OwnedSums::AlongRows;
    if (along_rows ? block.row + block.rows < loop_.rows() : block.column + block.columns < loop_.columns()) return;
    write_elements(totals, along_rows ? block.columns : block.rows, array.dtype, result, 1);
    std::fill_n(totals, along_rows ? block.columns : block.rows, 0.0);
  }

  void store(size_t index, const Block& block) const {
    const Array& array = loop_.arrays_[index];
    const Real* values = buffer(array.place);
    std::byte* to = address(index, block);
    if (has_shared_totals(array)) return add_to_totals(array, reinterpret_cast<double*>(to), block);
    if (array.sums) return add_to_owned_sums(array, to, block);
    const int64_t row_bytes = array.row_stride * width_of(array);
    if constexpr (kIsFloat) {
      if (array.dtype == DType::Float32 && array.column_stride == 1) {
        return micro_.copy_block(
            {values, block.columns, 1, block.rows, block.columns, reinterpret_cast<float*>(to), array.row_stride});
      }
      if (is_dense_half(array)) {
        for (int64_t row = 0; row < block.rows; ++row)
          micro_.narrow_row(format_of(array.dtype), values + row * block.columns, block.columns, to + row * row_bytes);
        return;
      }
    }
    for (int64_t row = 0; row < block.rows; ++row)
      write_elements(values + row * block.columns, block.columns, array.dtype, to + row * row_bytes,
                     array.column_stride);
  }

  void run_block(const Block& block) {
    int64_t streams = 0;
    for (int i = 0; i < std::ssize(loop_.arrays_); ++i) {
      const Array& array = loop_.arrays_[i];
      float*& first = places_[array.place].first;
      if (array.access == Access::InPlace) {
        first = reinterpret_cast<float*>(address(i, block));
        if (std::find(streams_, streams_ + streams, first) == streams_ + streams) streams_[streams++] = first;
        if (array.sums && block.row == 0) std::fill_n(reinterpret_cast<Real*>(first), block.columns, Real{0});
      } else if (i < formula_.inputs) {
        load(i, block);
      } else if (array.sums && array.access != Access::Buffered) {
        std::fill_n(buffer(array.place),
                    array.access == Access::Scalar ? loop_.group() : periodic_rows() * block.columns, Real{0});
      }
    }
    for (size_t i = 0; i < loop_.steps_.size(); ++i) {
      const auto& [code, places] = loop_.steps_[i];
      steps_[i] = {code, {places_[places[0]], places_[places[1]]}};
    }
    micro_.run_formula(
        {steps_, block.rows * block.columns * loop_.words(), loop_.period_ * loop_.words(), streams_, streams});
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
  owned_ = find_owned_sums();
  tasks_ = count_tasks();
  if (tasks_ > 0) {
    const int64_t own = divide_up(element_count(sizes), tasks_);
    const int64_t even = divide_up(own, divide_up(own, kMaxFloatTerms * period_));
    const bool is_cut_across = owned_ == OwnedSums::AlongRows && columns() > kBufferFloats;
    bool is_buffered = is_cut_across || cut_into_blocks(round_up(even, even > columns() ? columns() : group()));
    // A number for each row needs no buffer if a block is one row.
    if (is_buffered && !is_cut_across && columns() > kBufferFloats / 4 && columns() <= kMaxPeriod)
      is_buffered = cut_into_blocks(columns());
    if (is_buffered) cut_into_blocks(kBufferFloats);
    tasks_ = std::min(tasks_, blocks_ / blocks_together());
  }
  for (Array& array : arrays_) {
    if (array.sums && owned_ != OwnedSums::None)
      array.sum_count = owned_ == OwnedSums::AlongRows ? block_columns_ : block_rows_;
  }
  lay_out_places();
}

FusedLoop::OwnedSums FusedLoop::find_owned_sums() const {
  if (element_count(nest_.sizes) == 0) return OwnedSums::None;
  const auto all_run_along = [&](size_t summed) {
    for (size_t i = 0; i < arrays_.size(); ++i) {
      for (size_t axis = 0; arrays_[i].sums && axis < nest_.sizes.size(); ++axis) {
        if ((nest_.strides[i][axis] == 0) != (axis == summed)) return false;
      }
    }
    return std::ranges::any_of(arrays_, &Array::sums) &&
           element_count(nest_.sizes) / nest_.sizes[summed] >= kMinOwnedSums;
  };
  if (all_run_along(nest_.sizes.size() - 1)) return OwnedSums::AlongColumns;
  const int64_t strips = element_count(nest_.sizes) / (rows() * columns()) * divide_up(columns(), kBufferFloats);
  const bool feeds_all_threads = strips >= int64_t{4} * cpu_.threads();
  return feeds_all_threads && all_run_along(nest_.sizes.size() - 2) ? OwnedSums::AlongRows : OwnedSums::None;
}

int64_t FusedLoop::blocks_together() const {
  if (owned_ == OwnedSums::None) return 1;
  return owned_ == OwnedSums::AlongRows ? blocks_down() : blocks_across();
}

// Each task has its own totals, added in order afterwards, so the sums do not depend on which thread ran what.
int64_t FusedLoop::count_tasks() {
  const int64_t count = element_count(nest_.sizes);
  int64_t totals = 0;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (!arrays_[i].sums || owned_ != OwnedSums::None) continue;
    arrays_[i].sum_count = 1;
    for (size_t axis = 0; axis < nest_.sizes.size(); ++axis) {
      if (nest_.strides[i][axis] != 0) arrays_[i].sum_count *= nest_.sizes[axis];
    }
    totals += arrays_[i].sum_count;
  }
  if (count == 0) return 0;
  auto steps = static_cast<double>(2 * arrays_.size());
  for (const Formula::Instruction& instruction : formula_.instructions)
    steps += instruction.operation >= Arithmetic::Expm1 ? kLongFunctionSteps : 1;
  int64_t most = std::max<int64_t>(count / period_ / kMinTaskRows / cpu_.threads(), 1) * cpu_.threads();
  if (totals > 0) most = std::clamp<int64_t>(count / totals / 4, 1, cpu_.threads());
  return cpu_.tasks_for(most, static_cast<double>(count) * steps * kHeldVectors / static_cast<double>(group()));
}

bool FusedLoop::cut_into_blocks(int64_t most_numbers) {
  block_columns_ = std::min(columns(), most_numbers);
  block_rows_ = std::min(rows(), most_numbers / block_columns_);
  blocks_ = element_count(nest_.sizes) / (rows() * columns()) * blocks_down() * blocks_across();
  // A few long rows are added up in the result itself. A lone row's sum may be the same memory as the row.
  const bool sums_in_place =
      owned_ == OwnedSums::AlongRows && block_rows_ == 1 && rows() > 1 && rows() <= kMaxRowsSummedInPlace;
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    Array& array = arrays_[i];
    const bool may_repeat = i < formula_.inputs || array.sums;
    const bool is_dense =
        (array.column_stride == 1 || columns() == 1) && (array.row_stride == columns() || block_rows_ == 1);
    array.access = Access::Buffered;
    if (is_dense && array.dtype == formula_.dtype && (!array.sums || sums_in_place)) {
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
  Sizes numbers(formula_.value_count() + 2 * formula_.outputs.size(), group());
  std::vector<Delivery> deliveries;
  for (int i = 0; i < std::ssize(arrays_); ++i) {
    Array& array = arrays_[i];
    array.totals = scratch_.add<double>(array.sum_count, std::max<int64_t>(tasks_, 1));
    if (array.access == Access::Buffered) numbers[array.place] = block_rows_ * block_columns_;
    if (array.access == Access::Periodic) numbers[array.place] = round_up(period_ + group(), columns());
    if (i < formula_.inputs) continue;
    deliveries.push_back(array.access == Access::InPlace ? Delivery::Shared : Delivery::Stored);
    if (array.sums && array.access != Access::Buffered) deliveries.back() = Delivery::Summed;
  }
  steps_ = write_steps(formula_, deliveries, *cpu_.micro);

  int64_t total = 0;
  for (int64_t size : numbers) {
    place_offsets_.push_back(total);
    // An odd count of lines keeps buffers from sharing the low address bits that loads and stores are matched by.
    total += round_up(size * words(), kMaxLanes) | (size > group() ? kMaxLanes : 0);
  }
  const int threads = cpu_.threads();
  buffers_ = scratch_.add(total, threads);
  places_ = scratch_.add<FormulaOperand>(std::ssize(numbers), threads);
  bound_steps_ = scratch_.add<FormulaStep>(std::ssize(steps_), threads);
  starts_ = scratch_.add<std::byte*>(std::ssize(arrays_), threads);
  loaded_ = scratch_.add<const std::byte*>(formula_.inputs, threads);
  streams_ = scratch_.add<float*>(std::ssize(arrays_), threads);
}

void FusedLoop::write_sums(void* const* arrays, std::byte* scratch) const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& array = arrays_[i];
    if (array.sum_count == 0) continue;
    double* totals = array.totals.in(scratch);
    if (tasks_ == 0) std::fill_n(totals, array.sum_count, 0.0);
    for (int64_t task = 1; task < tasks_; ++task) {
      cpu_.micro->float64.reduce_columns[static_cast<int>(ReductionOp::Sum)](
          {array.totals.in(scratch, task), 1, array.sum_count, 0, totals});
    }
    write_elements(totals, array.sum_count, array.dtype, static_cast<std::byte*>(arrays[i]), 1);
  }
}

void FusedLoop::run(void* const* arrays, std::byte* scratch) const {
  cpu_.pool.run(tasks_, [&](int64_t task, int thread) {
    const int64_t together = blocks_together();
    const Range own = share(blocks_ / together, tasks_, task);
    const Range blocks{own.begin * together, own.end * together};
    if (formula_.dtype == DType::Float64) return Worker<double>(*this, arrays, scratch, task, thread).run(blocks);
    Worker<float>(*this, arrays, scratch, task, thread).run(blocks);
  });
  if (owned_ == OwnedSums::None) write_sums(arrays, scratch);
}

}  // namespace kiln::kernels
