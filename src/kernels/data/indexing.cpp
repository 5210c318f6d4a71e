#include "kernels/data/indexing.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {
namespace {

// Calls `body` with an unsigned integer as wide as the dtype.
template <class Body>
void with_width(DType dtype, const Body& body) {
  switch (size_of(dtype)) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

template <Meeting kMeeting, class T>
T meet(T old, T arriving) {
  if constexpr (kMeeting == Meeting::Add) return static_cast<T>(old + arriving);
  if constexpr (kMeeting == Meeting::Multiply) return old * arriving;
  if constexpr (kMeeting == Meeting::Max) return arriving > old || std::isnan(arriving) ? arriving : old;
  if constexpr (kMeeting == Meeting::Min) return arriving < old || std::isnan(arriving) ? arriving : old;
  return arriving;
}

}  // namespace

Indexing::Indexing(const IndexedShape& shape, bool writes_table, const CpuContext& cpu)
    : cpu_(cpu),
      dtype_(shape.dtype),
      count_(element_count(shape.shape)),
      extent_(shape.extent),
      axis_stride_(shape.table_strides[shape.axis]),
      nest_{{}, {{}, {}, {}}},
      distinct_indices_{{}, {{}}} {
  const Sizes& written = writes_table ? shape.table_strides : shape.element_strides;
  Sizes order(shape.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return written[a] > written[b]; });
  for (int64_t axis : order) {
    if (axis == shape.axis) blocks_ = element_count(nest_.sizes);
    nest_.sizes.push_back(shape.shape[axis]);
    nest_.strides[0].push_back(axis == shape.axis ? 0 : shape.table_strides[axis]);
    nest_.strides[1].push_back(shape.index_strides[axis]);
    nest_.strides[2].push_back(shape.element_strides[axis]);
    if (shape.index_strides[axis] == 0) continue;
    distinct_indices_.sizes.push_back(shape.shape[axis]);
    distinct_indices_.strides[0].push_back(shape.index_strides[axis]);
  }
  nest_ = nest_.merged(1);
  distinct_indices_ = distinct_indices_.merged(1);
}

bool Indexing::can_scatter(DType dtype, Meeting meeting) {
  const bool adds_integers = meeting == Meeting::Add && dtype != DType::Bool && !is_floating(dtype);
  return meeting == Meeting::Replace || dtype == DType::Float32 || adds_integers;
}

double Indexing::cycles() const {
  const double runs = static_cast<double>(count_) / static_cast<double>(std::max<int64_t>(nest_.sizes.back(), 1));
  return static_cast<double>(count_) * (nest_.strides[1].back() == 0 ? 0.25 : 1.5) + 10 * runs;
}

bool Indexing::are_in_range(const int64_t* indices) const {
  const int64_t step = distinct_indices_.strides[0].back();
  bool outside = false;
  for_each_run<1>(distinct_indices_, {0, count_ == 0 ? 0 : element_count(distinct_indices_.sizes)},
                  [&](const auto& at, int64_t count) {
                    for (int64_t i = 0; i < count; ++i)
                      outside |= static_cast<uint64_t>(indices[at[0] + i * step]) >= static_cast<uint64_t>(extent_);
                  });
  return !outside;
}

template <class T>
void Indexing::gather_as(const T* table, const int64_t* indices, T* elements) const {
  cpu_.split(count_, cycles(), [&](Range range, int) {
    const int64_t table_step = nest_.strides[0].back();
    const int64_t index_step = nest_.strides[1].back();
    const int64_t step = nest_.strides[2].back();
    const int64_t stride = axis_stride_;
    for_each_run<3>(nest_, range, [&](const auto& at, int64_t count) {
      const T* from = table + at[0];
      const int64_t* index = indices + at[1];
      T* to = elements + at[2];
      if (index_step == 0 && table_step == 1 && step == 1) {
        std::memcpy(to, from + *index * stride, count * sizeof(T));
        return;
      }
      for (int64_t i = 0; i < count; ++i) to[i * step] = from[i * table_step + index[i * index_step] * stride];
    });
  });
}

template <Meeting kMeeting, class T>
void Indexing::scatter_as(T* table, const int64_t* indices, const T* elements) const {
  const int64_t block = count_ / blocks_;
  cpu_.split(blocks_, cycles(), [&](Range range, int) {
    const int64_t table_step = nest_.strides[0].back();
    const int64_t index_step = nest_.strides[1].back();
    const int64_t step = nest_.strides[2].back();
    const int64_t stride = axis_stride_;
    for_each_run<3>(nest_, {range.begin * block, range.end * block}, [&](const auto& at, int64_t count) {
      T* to = table + at[0];
      const int64_t* index = indices + at[1];
      const T* from = elements + at[2];
      if (index_step == 0 && table_step == 1 && step == 1) {
        T* row = to + *index * stride;
        if constexpr (kMeeting == Meeting::Replace) {
          std::memcpy(row, from, count * sizeof(T));
          return;
        } else if constexpr (kMeeting == Meeting::Add && std::is_same_v<T, float>) {
          cpu_.micro->finish_row(row, count, {.addend = from});
          return;
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        T& target = to[i * table_step + index[i * index_step] * stride];
        target = meet<kMeeting>(target, from[i * step]);
      }
    });
  });
}

void Indexing::gather(const void* table, const int64_t* indices, void* elements) const {
  if (count_ == 0) return;
  with_width(dtype_, [&]<class T>(T) { gather_as(static_cast<const T*>(table), indices, static_cast<T*>(elements)); });
}

void Indexing::scatter(void* table, const int64_t* indices, const void* elements, Meeting meeting) const {
  using enum Meeting;
  if (count_ == 0) return;
  if (meeting == Replace || dtype_ != DType::Float32) {
    return with_width(dtype_, [&]<class T>(T) {
      const auto kernel = meeting == Replace ? &Indexing::scatter_as<Replace, T> : &Indexing::scatter_as<Add, T>;
      (this->*kernel)(static_cast<T*>(table), indices, static_cast<const T*>(elements));
    });
  }
  auto* to = static_cast<float*>(table);
  const auto* from = static_cast<const float*>(elements);
  switch (meeting) {
    case Multiply: return scatter_as<Multiply>(to, indices, from);
    case Max: return scatter_as<Max>(to, indices, from);
    case Min: return scatter_as<Min>(to, indices, from);
    default: return scatter_as<Add>(to, indices, from);
  }
}

}  // namespace kiln::kernels
