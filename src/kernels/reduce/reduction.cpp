#include "kernels/reduce/reduction.h"

#include <array>
#include <cmath>

namespace kiln::kernels {
namespace {

// Neighbouring lanes go together, so that memory is read in order.
constexpr int64_t kBundle = 64;

template <class T>
struct Bundle {
  const T* x;
  int64_t length;
  int64_t stride;
  int64_t lanes;
};

template <class T>
struct Entry {
  T value;
  int64_t position;
};

template <class T>
bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(value);
  return false;
}

template <bool kLargest, class T>
bool beats(T candidate, T best) {
  return !(kLargest ? candidate <= best : candidate >= best) && !is_nan(best);
}

template <bool kLargest, class T>
void select(const Bundle<T>& bundle, T* values, int64_t* positions) {
  std::array<Entry<T>, kBundle> best;
  if (bundle.lanes == 1) {
    Entry<T> found{bundle.x[0], 0};
    for (int64_t k = 1; k < bundle.length; ++k) {
      if (beats<kLargest>(bundle.x[k * bundle.stride], found.value)) found = {bundle.x[k * bundle.stride], k};
    }
    best[0] = found;
  }
  for (int64_t k = 0; bundle.lanes > 1 && k < bundle.length; ++k) {
    const T* row = bundle.x + k * bundle.stride;
    for (int64_t i = 0; i < bundle.lanes; ++i) {
      if (k == 0 || beats<kLargest>(row[i], best[i].value)) best[i] = {row[i], k};
    }
  }
  for (int64_t i = 0; i < bundle.lanes; ++i) {
    if (values != nullptr) values[i] = best[i].value;
    if (positions != nullptr) positions[i] = best[i].position;
  }
}

// Floats add up in double precision, as PyTorch's running sums do; integers wrap.
template <class T>
void add_up(const Bundle<T>& bundle, T* y, bool running) {
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  std::array<Total, kBundle> totals{};
  for (int64_t k = 0; k < bundle.length; ++k) {
    for (int64_t i = 0; i < bundle.lanes; ++i) {
      totals[i] += static_cast<Total>(bundle.x[k * bundle.stride + i]);
      if (running) y[k * bundle.stride + i] = static_cast<T>(totals[i]);
    }
  }
  for (int64_t i = 0; !running && i < bundle.lanes; ++i) y[i] = static_cast<T>(totals[i]);
}

template <class T>
void sort_positions(const Bundle<T>& bundle, bool descending, int64_t wanted, Entry<T>* entries, int64_t* positions) {
  const auto precedes = [descending](const Entry<T>& a, const Entry<T>& b) {
    if (a.value < b.value || (is_nan(b.value) && !is_nan(a.value))) return !descending;
    if (b.value < a.value || (is_nan(a.value) && !is_nan(b.value))) return descending;
    return a.position < b.position;
  };
  for (int64_t i = 0; i < bundle.lanes; ++i) {
    for (int64_t k = 0; k < bundle.length; ++k) entries[k] = {bundle.x[k * bundle.stride + i], k};
    if (wanted < bundle.length) {
      std::partial_sort(entries, entries + wanted, entries + bundle.length, precedes);
    } else {
      std::sort(entries, entries + bundle.length, precedes);
    }
    for (int64_t k = 0; k < wanted; ++k) positions[k * bundle.stride + i] = entries[k].position;
  }
}

}  // namespace

Reduction::Reduction(ReductionOp op, const ReductionShape& shape, const CpuContext& cpu)
    : op_(op),
      shape_(shape),
      cpu_(cpu),
      entries_(scratch_.add<std::byte>(
          op >= ReductionOp::Ascending ? shape.length * int64_t{sizeof(Entry<int64_t>)} : 0, cpu.threads())) {}

bool Reduction::takes(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::Int64 || dtype == DType::Int32 || dtype <= DType::UInt8;
}

template <class T>
void Reduction::run_as(const T* x, void* y, std::byte* scratch) const {
  const int64_t bundles = divide_up(shape_.inner, kBundle);
  const double cycles =
      static_cast<double>(shape_.outer * shape_.length * shape_.inner) * (op_ >= ReductionOp::Ascending ? 30 : 2);
  cpu_.split(shape_.outer * bundles, cycles, [&](Range range, int thread) {
    for (int64_t item = range.begin; item < range.end; ++item) {
      const int64_t first = item % bundles * kBundle;
      const int64_t start = item / bundles * shape_.length * shape_.inner + first;
      const Bundle<T> bundle{x + start, shape_.length, shape_.inner, std::min(kBundle, shape_.inner - first)};
      const int64_t place = op_ >= ReductionOp::CumSum ? start : item / bundles * shape_.inner + first;
      const auto values = [&] { return static_cast<T*>(y) + place; };
      const auto positions = [&] { return static_cast<int64_t*>(y) + place; };
      switch (op_) {
        case ReductionOp::Max: select<true>(bundle, values(), nullptr); break;
        case ReductionOp::Min: select<false>(bundle, values(), nullptr); break;
        case ReductionOp::ArgMax: select<true, T>(bundle, nullptr, positions()); break;
        case ReductionOp::ArgMin: select<false, T>(bundle, nullptr, positions()); break;
        case ReductionOp::Sum:
        case ReductionOp::CumSum: add_up(bundle, values(), op_ == ReductionOp::CumSum); break;
        default:
          sort_positions(bundle, op_ == ReductionOp::Descending, shape_.wanted,
                         reinterpret_cast<Entry<T>*>(entries_.in(scratch, thread)), positions());
      }
    }
  });
}

void Reduction::run(const void* x, void* y, std::byte* scratch) const {
  switch (shape_.dtype) {
    case DType::Float32: return run_as(static_cast<const float*>(x), y, scratch);
    case DType::Int64: return run_as(static_cast<const int64_t*>(x), y, scratch);
    case DType::Int32: return run_as(static_cast<const int32_t*>(x), y, scratch);
    default: return run_as(static_cast<const uint8_t*>(x), y, scratch);
  }
}

}  // namespace kiln::kernels
