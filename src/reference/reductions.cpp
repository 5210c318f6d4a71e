#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/operators.h"

namespace kiln::reference {
namespace {

// A total order with NaN above everything.
template <class Number>
bool ranks_below(Number a, Number b) {
  return a < b || (std::isnan(b) && !std::isnan(a));
}

// Whether `candidate` takes over from `best`. NaN wins both a maximum and a minimum, and the first of equals stays.
template <class Number>
bool beats(Number candidate, Number best, bool largest) {
  if (std::isnan(best)) return false;
  return std::isnan(candidate) || (largest ? candidate > best : candidate < best);
}

template <class Number>
void reduce_axes(const Call& call) {
  const std::vector<Number> x = elements_of<Number>(call[0]);
  const Sizes targets = all_offsets(call[0].shape(), broadcast_strides(call.result.shape(), call.result.rank()));
  std::vector<Number> result(call.result.size(), call.op == Op::Prod ? 1 : 0);
  std::vector<bool> started(result.size());
  for (size_t i = 0; i < x.size(); ++i) {
    Number& total = result[targets[i]];
    if (call.op == Op::Sum || call.op == Op::Prod) {
      total = call.op == Op::Sum ? plus(total, x[i]) : times(total, x[i]);
    } else if (!started[targets[i]] || beats(x[i], total, call.op == Op::Max)) {
      total = x[i];
      started[targets[i]] = true;
    }
  }
  call.store(result);
}

template <class Number>
Sizes positions_for(const Call& call, const std::vector<Number>& line) {
  if (call.op != Op::ArgSort) {
    int64_t best = 0;
    for (int64_t i = 1; i < std::ssize(line); ++i) best = beats(line[i], line[best], call.op == Op::ArgMax) ? i : best;
    return {best};
  }
  Sizes order(line.size());
  std::iota(order.begin(), order.end(), 0);
  const bool descending = call.attributes.flag("descending");
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return descending ? ranks_below(line[b], line[a]) : ranks_below(line[a], line[b]);
  });
  return order;
}

template <class Number>
void map_lines(const Call& call) {
  const Tensor& x = call[0];
  const Tensor& result = call.result;
  const int64_t inner = row_major_strides(x.shape())[call.axis()];
  std::vector<Number> line(x.shape()[call.axis()]);
  for (int64_t index = 0; index < x.size() / std::ssize(line); ++index) {
    const auto start = [&](const Tensor& tensor) {
      const int64_t offset = index / inner * inner * tensor.shape()[call.axis()] + index % inner;
      return tensor.bytes() + offset * size_of(tensor.dtype());
    };
    read_elements(x.dtype(), start(x), inner, std::ssize(line), line.data());
    if (call.op == Op::CumSum || call.op == Op::CumProd) {
      std::partial_sum(line.begin(), line.end(), line.begin(),
                       [&](Number a, Number b) { return call.op == Op::CumSum ? plus(a, b) : times(a, b); });
      write_elements(line.data(), std::ssize(line), result.dtype(), start(result), inner);
    } else {
      const Sizes positions = positions_for(call, line);
      write_elements(positions.data(), std::ssize(positions), result.dtype(), start(result), inner);
    }
  }
}

}  // namespace

void reduction(const Call& call) {
  with_number_type(call[0].dtype(), [&]<class Number>(Number) { reduce_axes<Number>(call); });
}

void along_axis(const Call& call) {
  with_number_type(call[0].dtype(), [&]<class Number>(Number) { map_lines<Number>(call); });
}

}  // namespace kiln::reference
