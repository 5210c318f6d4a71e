#include "kernels/data/indexing.h"

#include <atomic>
#include <cstring>
#include <numeric>

#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {

/// One stretch of the innermost loop. Steps count elements.
struct Indexing::Run {
  void* table;
  const int64_t* indices;
  void* elements;
  int64_t count;
  int64_t table_step;
  int64_t index_step;
  int64_t element_step;
  int64_t axis_stride;
  uint64_t extent;
};

namespace {

using Run = Indexing::Run;
using RunKernel = bool (*)(const Run&);

// Calls `body(the table's element, the other)` up to the first index that is out of range.
template <class T, class Body>
bool each_pair(const Run run, Body body) {
  T* table = static_cast<T*>(run.table);
  T* element = static_cast<T*>(run.elements);
  const int64_t* index = run.indices;
  for (int64_t left = run.count; left > 0; --left) {
    const int64_t place = *index;
    if (static_cast<uint64_t>(place) >= run.extent) return false;
    body(table[place * run.axis_stride], *element);
    table += run.table_step;
    index += run.index_step;
    element += run.element_step;
  }
  return true;
}

template <class T>
bool gather_run(const Run& run) {
  return each_pair<T>(run, [](const T& stored, T& element) { element = stored; });
}

template <ScatterOp kOp, class T>
bool scatter_run(const Run& run) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  return each_pair<T>(run, [](T& old, T arriving) {
    const bool is_nan = arriving != arriving;  // NOLINT(misc-redundant-expression): only a NaN differs from itself
    if constexpr (kOp == ScatterOp::Replace) old = arriving;
    if constexpr (kOp == ScatterOp::Add) old = static_cast<T>(Wrapping(old) + Wrapping(arriving));
    if constexpr (kOp == ScatterOp::Multiply) old = static_cast<T>(Wrapping(old) * Wrapping(arriving));
    if constexpr (kOp == ScatterOp::Max) old = is_nan ? arriving : std::max(old, arriving);
    if constexpr (kOp == ScatterOp::Min) old = is_nan ? arriving : std::min(old, arriving);
  });
}

template <class T>
RunKernel kernel_for(std::optional<ScatterOp> op) {
  using enum ScatterOp;
  if (!op) return gather_run<T>;
  constexpr RunKernel kKernels[] = {scatter_run<Replace, T>, scatter_run<Add, T>, scatter_run<Multiply, T>,
                                    scatter_run<Max, T>, scatter_run<Min, T>};
  return kKernels[static_cast<int>(*op)];
}

RunKernel kernel_for(DType dtype, std::optional<ScatterOp> op) {
  switch (dtype) {
    case DType::Bool: return kernel_for<uint8_t>(op == ScatterOp::Add ? ScatterOp::Max : op);
    case DType::UInt8: return kernel_for<uint8_t>(op);
    case DType::Int8: return kernel_for<int8_t>(op);
    case DType::Int32: return kernel_for<int32_t>(op);
    case DType::Int64: return kernel_for<int64_t>(op);
    case DType::Float32: return kernel_for<float>(op);
    case DType::Float64: return kernel_for<double>(op);
    default: return kernel_for<int16_t>(op);  // 16-bit floats are only moved
  }
}

}  // namespace

std::optional<int64_t> find_outside(const int64_t* indices, const LoopNest& nest, int64_t extent,
                                    const CpuContext& cpu) {
  const int64_t count = element_count(nest.sizes);
  const int64_t step = nest.strides[0].back();
  const auto search = [&](Range range) {
    std::optional<int64_t> culprit;
    for_each_run<1>(nest, range, [&](const auto& at, int64_t length) {
      if (culprit || (step == 1 && cpu.micro->lookups->are_below(indices + at[0], length, extent))) return;
      for (int64_t i = 0; i < length && !culprit; ++i) {
        const int64_t index = indices[at[0] + i * step];
        if (index < 0 || index >= extent) culprit = index;
      }
    });
    return culprit;
  };
  std::atomic<bool> is_found = false;
  cpu.split(count, static_cast<double>(count) / 2, [&](Range range, int) {
    if (search(range)) is_found = true;
  });
  return is_found ? search({0, count}) : std::nullopt;
}

Indexing::Indexing(const IndexedShape& shape, std::optional<ScatterOp> op, const CpuContext& cpu)
    : cpu_(cpu),
      op_(op),
      dtype_(shape.dtype),
      count_(element_count(shape.shape)),
      extent_(shape.extent),
      axis_stride_(shape.table_strides[shape.axis]),
      nest_{{}, {{}, {}, {}}},
      move_run_(kernel_for(shape.dtype, op)) {
  const Sizes& written = op ? shape.table_strides : shape.element_strides;
  Sizes order(shape.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return written[a] > written[b]; });
  for (int64_t axis : order) {
    if (axis == shape.axis) blocks_ = op ? element_count(nest_.sizes) : count_;
    nest_.sizes.push_back(shape.shape[axis]);
    nest_.strides[0].push_back(axis == shape.axis ? 0 : shape.table_strides[axis]);
    nest_.strides[1].push_back(shape.index_strides[axis]);
    nest_.strides[2].push_back(shape.element_strides[axis]);
  }
  nest_ = nest_.merged(1);
}

bool Indexing::can_scatter(DType dtype, ScatterOp op) {
  return op == ScatterOp::Replace || size_of(dtype) != 2 || !is_floating(dtype);
}

// Of the runs that have one index, it moves only those whose index it owns.
bool Indexing::run_part(std::byte* table, const int64_t* indices, std::byte* elements, Range range, Range owned) const {
  const int64_t width = size_of(dtype_);
  const auto step = [&](size_t array) { return nest_.strides[array].back(); };
  Run run{nullptr, nullptr, nullptr, 0, step(0), step(1), step(2), axis_stride_, static_cast<uint64_t>(extent_)};
  const bool is_contiguous = run.index_step == 0 && run.table_step == 1 && run.element_step == 1;
  const bool copies = is_contiguous && op_.value_or(ScatterOp::Replace) == ScatterOp::Replace;
  const bool has_vectors = is_contiguous && dtype_ == DType::Float32 && nest_.sizes.back() >= cpu_.micro->lanes;
  bool is_in_range = true;
  for_each_run<3>(nest_, range, [&](const auto& at, int64_t count) {
    const int64_t index = indices[at[1]];
    is_in_range &= index >= 0 && index < extent_;
    if (index < owned.begin || index >= owned.end) return;
    std::byte* row = table + (at[0] + index * axis_stride_) * width;
    std::byte* own = elements + at[2] * width;
    if (copies) {
      std::memcpy(op_ ? row : own, op_ ? own : row, count * width);
    } else if (has_vectors) {
      cpu_.micro->lookups->scatter_row(*op_, reinterpret_cast<float*>(own), count, reinterpret_cast<float*>(row));
    } else {
      run.table = table + at[0] * width;
      run.indices = indices + at[1];
      run.elements = own;
      run.count = count;
      is_in_range &= move_run_(run);
    }
  });
  return is_in_range;
}

bool Indexing::run(void* table, const int64_t* indices, void* elements) const {
  constexpr int64_t kLeastOwnedRun = 32;
  if (count_ == 0) return true;
  const bool has_one_index = nest_.strides[1].back() == 0;
  const double cycles =
      static_cast<double>(count_) * ((has_one_index ? 0.25 : 1.5) + 10.0 / static_cast<double>(nest_.sizes.back()));
  // With too few blocks, each thread looks at every index and keeps to its own part of the table.
  const int64_t owners = op_ && has_one_index && nest_.sizes.back() >= kLeastOwnedRun
                             ? cpu_.tasks_for(divide_up(cpu_.threads(), blocks_), cycles)
                             : 1;
  const int64_t parts = cpu_.tasks_for(blocks_, cycles);
  const int64_t block = count_ / blocks_;
  std::atomic<bool> is_in_range = true;
  cpu_.pool.run(parts * owners, [&](int64_t task, int) {
    const Range blocks = share(blocks_, parts, task / owners);
    if (!run_part(static_cast<std::byte*>(table), indices, static_cast<std::byte*>(elements),
                  {blocks.begin * block, blocks.end * block}, share(extent_, owners, task % owners))) {
      is_in_range = false;
    }
  });
  return is_in_range;
}

}  // namespace kiln::kernels
