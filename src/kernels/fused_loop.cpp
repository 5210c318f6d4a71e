#include "kernels/fused_loop.h"

#include "core/elements.h"

namespace kiln::kernels {
namespace {

// Eight blocks fit in a 32 KB L1, and one is long enough to dwarf the call that handles it.
constexpr int64_t kBlockFloats = 1024;

}  // namespace

// One thread's walk over a run of blocks.
class FusedLoop::Worker {
 public:
  Worker(const FusedLoop& loop, void* const* arrays, std::byte* scratch, int64_t task, int slot)
      : loop_(loop),
        formula_(loop.formula_),
        micro_(*loop.machine_.micro),
        arrays_(arrays),
        scratch_(scratch),
        task_(task),
        registers_(loop.registers_.in(scratch, slot)),
        streams_(loop.streams_.in(scratch, slot)),
        starts_(loop.starts_.in(scratch, slot)),
        loaded_(loop.loaded_.in(scratch, slot)) {
    std::fill_n(loaded_, formula_.inputs, nullptr);
    for (int i = 0; i < std::ssize(formula_.constants); ++i) set_scalar(formula_.inputs + i, formula_.constants[i]);
    for (const Array& array : loop.arrays_) std::fill_n(array.sums.in(scratch, task), array.sum_count, 0.0);
  }

  void run(Range range) {
    const int64_t rows = *(loop_.nest_.sizes.end() - 2);
    const int64_t columns = loop_.nest_.sizes.back();
    const int64_t across = divide_up(columns, loop_.block_columns_);
    const int64_t down = divide_up(rows, loop_.block_rows_);
    Block block{range.begin / across / down, range.begin / across % down * loop_.block_rows_,
                range.begin % across * loop_.block_columns_, 0, 0};
    for (int64_t index = range.begin; index < range.end; ++index) {
      if (index == range.begin || (block.row == 0 && block.column == 0)) enter_plane(block.plane);
      block.rows = std::min(loop_.block_rows_, rows - block.row);
      block.columns = std::min(loop_.block_columns_, columns - block.column);
      run_block(block);
      block.column = block.column + block.columns == columns ? 0 : block.column + block.columns;
      if (block.column == 0) block.row = block.row + block.rows == rows ? 0 : block.row + block.rows;
      if (block.column == 0 && block.row == 0) ++block.plane;
    }
  }

 private:
  static int64_t width_of(const Array& array) {
    if (array.access == Access::Summed) return sizeof(double);
    return array.dtype == DType::Float32 ? int64_t{sizeof(float)} : size_of(array.dtype);
  }

  float* register_of(int value) const { return registers_ + loop_.register_offsets_[value]; }

  void set_scalar(int value, float number) {
    std::fill_n(register_of(value), kMaxLanes, number);
    streams_[value] = {register_of(value), 0};
  }

  void enter_plane(int64_t plane) {
    const LoopNest& nest = loop_.nest_;
    for (size_t i = 0; i < loop_.arrays_.size(); ++i) {
      const Array& array = loop_.arrays_[i];
      void* base = array.access == Access::Summed ? array.sums.in(scratch_, task_) : arrays_[i];
      starts_[i] = static_cast<std::byte*>(base) +
                   offset_at(plane, nest.sizes, nest.strides[i], nest.sizes.size() - 2) * width_of(array);
    }
  }

  std::byte* address(size_t index, const Block& block) const {
    const Array& array = loop_.arrays_[index];
    return starts_[index] + (block.row * array.row_stride + block.column * array.column_stride) * width_of(array);
  }

  void load(int index, const Block& block) {
    const Array& array = loop_.arrays_[index];
    const std::byte* from = address(index, block);
    if (array.access == Access::InPlace) {
      streams_[index] = {reinterpret_cast<const float*>(from), 1};
      return;
    }
    // A value for each channel is the same in every block, so it is spread over a whole block once.
    const bool repeats =
        array.access == Access::Scalar || (array.row_stride == 0 && loop_.block_columns_ == loop_.nest_.sizes.back());
    if (repeats && loaded_[index] == from) return;
    loaded_[index] = from;
    float* to = register_of(index);
    if (array.access == Access::Scalar) {
      read_elements(array.dtype, from, 0, 1, to);
      return set_scalar(index, *to);
    }
    streams_[index] = {to, 1};
    const int64_t rows = repeats ? loop_.block_rows_ : block.rows;
    if (array.dtype == DType::Float32) {
      return micro_.copy_block({reinterpret_cast<const float*>(from), array.row_stride, array.column_stride, rows,
                                block.columns, to, block.columns});
    }
    for (int64_t row = 0; row < rows; ++row) {
      read_elements(array.dtype, from + row * array.row_stride * width_of(array), array.column_stride, block.columns,
                    to + row * block.columns);
    }
  }

  void store(size_t index, const float* values, const Block& block) const {
    const Array& array = loop_.arrays_[index];
    std::byte* to = address(index, block);
    if (array.access == Access::Summed) {
      auto* totals = reinterpret_cast<double*>(to);
      if (array.column_stride == 0)
        return micro_.add_row_sums(values, block.rows, block.columns, totals, array.row_stride);
      if (array.row_stride == 0) return micro_.add_column_sums(values, block.rows, block.columns, totals);
      return micro_.add_column_sums(values, 1, block.rows * block.columns, totals);
    }
    if (values == reinterpret_cast<float*>(to)) return;
    if (array.dtype == DType::Float32 && array.column_stride == 1) {
      return micro_.copy_block(
          {values, block.columns, 1, block.rows, block.columns, reinterpret_cast<float*>(to), array.row_stride});
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      write_elements(values + row * block.columns, block.columns, array.dtype,
                     to + row * array.row_stride * width_of(array), array.column_stride);
    }
  }

  void run_block(const Block& block) {
    const int64_t count = block.rows * block.columns;
    for (int input = 0; input < formula_.inputs; ++input) load(input, block);
    int value = formula_.inputs + static_cast<int>(formula_.constants.size());
    for (const Formula::Instruction& instruction : formula_.instructions) {
      float* to = register_of(value);
      // Only the last instruction may write straight to an output, which could be an input that others still read.
      for (size_t i = 0; &instruction == &formula_.instructions.back() && i < formula_.outputs.size(); ++i) {
        if (formula_.outputs[i].value != value || loop_.arrays_[formula_.inputs + i].access != Access::InPlace)
          continue;
        to = reinterpret_cast<float*>(address(formula_.inputs + i, block));
      }
      const auto& [a, b, c] = instruction.operands;
      const Stream operands[] = {streams_[a], streams_[b], streams_[c]};
      micro_.arithmetic[static_cast<int>(instruction.operation)](operands, to, count);
      streams_[value++] = {to, 1};
    }
    for (size_t i = 0; i < formula_.outputs.size(); ++i)
      store(formula_.inputs + i, streams_[formula_.outputs[i].value].first, block);
  }

  const FusedLoop& loop_;
  const Formula& formula_;
  const Microkernels& micro_;
  void* const* arrays_;
  std::byte* scratch_;
  int64_t task_;
  float* registers_;
  Stream* streams_;
  std::byte** starts_;
  const std::byte** loaded_;
};

FusedLoop::FusedLoop(Formula formula, const Sizes& sizes, const std::vector<LoopArray>& arrays, const Machine& machine)
    : formula_(std::move(formula)), machine_(machine), nest_{sizes, {}} {
  for (const LoopArray& array : arrays) nest_.strides.push_back(array.strides);
  nest_ = nest_.merged(2);
  const int64_t rows = *(nest_.sizes.end() - 2);
  const int64_t columns = nest_.sizes.back();
  block_columns_ = std::clamp<int64_t>(columns, 1, kBlockFloats);
  block_rows_ = std::clamp<int64_t>(rows, 1, kBlockFloats / block_columns_);
  const int64_t count = element_count(sizes);
  blocks_ =
      count == 0 ? 0 : count / (rows * columns) * divide_up(rows, block_rows_) * divide_up(columns, block_columns_);
  const auto steps = static_cast<double>(formula_.instructions.size() + 2 * arrays.size());
  tasks_ = machine.tasks_for(blocks_, static_cast<double>(count) * steps / machine.micro->lanes);

  for (size_t i = 0; i < arrays.size(); ++i) {
    Array array{arrays[i].dtype, Access::Copied, *(nest_.strides[i].end() - 2), nest_.strides[i].back()};
    const int output = static_cast<int>(i) - formula_.inputs;
    // An input that is also an output's value is copied, so that it is a whole block and safe from overwriting.
    const bool passes_through =
        std::ranges::count(formula_.outputs, static_cast<int>(i), &Formula::Output::value) > 0 && output < 0;
    const bool is_dense =
        (array.column_stride == 1 || columns == 1) && (array.row_stride == columns || block_rows_ == 1);
    const bool only_sums = std::ranges::all_of(formula_.outputs, &Formula::Output::sums);
    if (output >= 0 && formula_.outputs[output].sums) {
      array.access = Access::Summed;
    } else if (is_dense && array.dtype == DType::Float32 && (!passes_through || only_sums)) {
      array.access = Access::InPlace;
    } else if (output < 0 && !passes_through && array.column_stride == 0 &&
               (array.row_stride == 0 || block_rows_ == 1)) {
      array.access = Access::Scalar;
    }
    arrays_.push_back(array);
  }
  plan_sums();
  assign_registers();
}

// Each task has its own totals, added in order afterwards, so the sums do not depend on which thread ran what.
void FusedLoop::plan_sums() {
  int64_t totals = 0;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (arrays_[i].access != Access::Summed) continue;
    arrays_[i].sum_count = 1;
    for (size_t axis = 0; axis < nest_.sizes.size(); ++axis) {
      if (nest_.strides[i][axis] != 0) arrays_[i].sum_count *= nest_.sizes[axis];
    }
    totals += arrays_[i].sum_count;
  }
  if (totals > 0 && tasks_ > 0) {
    tasks_ =
        std::clamp<int64_t>(element_count(nest_.sizes) / totals / 4, 1, std::min<int64_t>(tasks_, machine_.threads()));
  }
  for (Array& array : arrays_) array.sums = scratch_.add<double>(array.sum_count, tasks_);
}

void FusedLoop::assign_registers() {
  const int first_result = formula_.inputs + static_cast<int>(formula_.constants.size());
  const int values = first_result + static_cast<int>(formula_.instructions.size());
  std::vector<int> last_use(values, -1);
  for (int value = first_result; value < values; ++value) {
    for (int operand : formula_.instructions[value - first_result].operands) last_use[operand] = value;
  }
  for (const Formula::Output& output : formula_.outputs) last_use[output.value] = values;

  // The extra line keeps registers from sharing the low address bits that loads and stores are matched by.
  const int64_t block_floats = round_up(block_rows_ * block_columns_, kMaxLanes) + kMaxLanes;
  int64_t floats = 0;
  Sizes spare;
  for (int value = 0; value < values; ++value) {
    if (value >= first_result) {
      for (int operand : formula_.instructions[value - first_result].operands) {
        if (operand < first_result || last_use[operand] != value) continue;
        last_use[operand] = -1;
        spare.push_back(register_offsets_[operand]);
      }
    }
    if (!spare.empty()) {
      register_offsets_.push_back(spare.back());
      spare.pop_back();
      continue;
    }
    register_offsets_.push_back(floats);
    const bool is_block = value >= first_result || (value < formula_.inputs && arrays_[value].access == Access::Copied);
    floats += is_block ? block_floats : kMaxLanes;
  }
  registers_ = scratch_.add(floats, machine_.threads());
  streams_ = scratch_.add<Stream>(values, machine_.threads());
  starts_ = scratch_.add<std::byte*>(std::ssize(arrays_), machine_.threads());
  loaded_ = scratch_.add<const std::byte*>(formula_.inputs, machine_.threads());
}

void FusedLoop::write_sums(void* const* arrays, std::byte* scratch) const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& array = arrays_[i];
    for (int64_t index = 0; index < array.sum_count; ++index) {
      double total = 0;
      for (int64_t task = 0; task < tasks_; ++task) total += array.sums.in(scratch, task)[index];
      static_cast<float*>(arrays[i])[index] = static_cast<float>(total);
    }
  }
}

void FusedLoop::run(void* const* arrays, std::byte* scratch) const {
  machine_.pool.run(tasks_, [&](int64_t task, int slot) {
    Worker(*this, arrays, scratch, task, slot).run(share(blocks_, tasks_, task));
  });
  write_sums(arrays, scratch);
}

}  // namespace kiln::kernels
