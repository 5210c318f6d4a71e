#include "kernels/reduce/scan.h"

#include <array>
#include <cmath>
#include <limits>

namespace kiln::kernels {
namespace {

template <class T, bool kMultiplies>
struct RunningTotal {
  using Result = T;
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  static constexpr int kRowsTogether = 4;
  Total total = kMultiplies ? 1 : 0;

  T take(T x, int64_t /*position*/) {
    total = kMultiplies ? total * static_cast<Total>(x) : total + static_cast<Total>(x);
    return static_cast<T>(total);
  }
};

template <class T, bool kLargest>
struct RunningExtreme {
  using Result = int64_t;
  using Limits = std::numeric_limits<T>;
  static constexpr int kRowsTogether = 1;
  static constexpr T kHighest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr T kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  T best = kLargest ? kLowest : kHighest;
  int64_t found = 0;

  int64_t take(T x, int64_t position) {
    if (x != x || (kLargest ? x >= best : x <= best)) {  // NOLINT(misc-redundant-expression)
      best = x;
      found = position;
    }
    return found;
  }
};

// How a scan moves along a lane.
struct ScanWalk {
  int64_t length;
  int64_t first;
  int64_t step;
};

// Several rows at once, where each is one chain of operations that wait for one another.
template <class Rule, int kRows, class T>
void scan_rows(const ScanWalk walk, const T* x, typename Rule::Result* y) {
  std::array<Rule, kRows> rules;
  for (int64_t k = 0, at = walk.first; k < walk.length; ++k, at += walk.step) {
    std::array<T, kRows> values;
    for (int row = 0; row < kRows; ++row) values[row] = x[row * walk.length + at];
    for (int row = 0; row < kRows; ++row) y[row * walk.length + at] = rules[row].take(values[row], k);
  }
}

constexpr int64_t kColumnsTogether = 256;

template <class Rule, class T>
void scan_columns(const ScanWalk walk, int64_t columns, const T* x, typename Rule::Result* y) {
  std::array<Rule, kColumnsTogether> rules;
  for (int64_t k = 0, at = walk.first; k < walk.length; ++k, at += walk.step) {
    for (int64_t i = 0; i < columns; ++i) y[at + i] = rules[i].take(x[at + i], k);
  }
}

template <class Rule, class T>
void scan_lanes(const Lanes& lanes, const ScanWalk& walk, const T* x, void* result, const CpuContext& cpu) {
  auto* y = static_cast<typename Rule::Result*>(result);
  constexpr int kRowsTogether = Rule::kRowsTogether;
  const int64_t together = lanes.inner == 1 ? kRowsTogether : kMaxLanes;
  cpu.split(divide_up(lanes.count(), together), 2 * lanes.elements(), [&](Range range, int) {
    const int64_t end = std::min(range.end * together, lanes.count());
    for (int64_t lane = range.begin * together, count = 0; lane < end; lane += count) {
      const int64_t at = lanes.start_of(lane, lanes.length);
      if (lanes.inner > 1) {
        count = std::min({kColumnsTogether, lanes.inner - lane % lanes.inner, end - lane});
        scan_columns<Rule>(walk, count, x + at, y + at);
      } else {
        count = end - lane >= kRowsTogether ? kRowsTogether : 1;
        count == 1 ? scan_rows<Rule, 1>(walk, x + at, y + at) : scan_rows<Rule, kRowsTogether>(walk, x + at, y + at);
      }
    }
  });
}

// Keeps the sum of exp(x - the maximum so far). Each element then needs one exponential and one logarithm, and neither
// waits for the element before, so both run on vectors.
template <class T>
void scan_log_sums(const ScanWalk& walk, const T* x, T* y, const Microkernels& micro) {
  constexpr int64_t kBlock = 256;
  std::array<double, kBlock> terms;
  std::array<double, kBlock + 1> tops;
  tops[0] = -std::numeric_limits<double>::infinity();
  double sum = 0;
  for (int64_t done = 0; done < walk.length; done += kBlock, tops[0] = tops[kBlock]) {
    const int64_t count = std::min(kBlock, walk.length - done);
    const int64_t first = walk.first + done * walk.step;
    const int64_t vectors = divide_up(count, micro.lanes / 2);
    const auto apply = [&](Arithmetic operation) {
      micro.float64_arithmetic[static_cast<int>(operation)][0].map(terms.data(), nullptr, nullptr, terms.data(),
                                                                   vectors);
    };
    std::fill(terms.begin() + count, terms.begin() + vectors * micro.lanes / 2, 0.0);
    for (int64_t i = 0; i < count; ++i) {
      const double value = x[first + i * walk.step];
      terms[i] = value == tops[i] ? 0 : -std::fabs(value - tops[i]);
      tops[i + 1] = std::max(tops[i], value);
    }
    apply(Arithmetic::Exp);
    for (int64_t i = 0; i < count; ++i) terms[i] = sum = tops[i + 1] > tops[i] ? sum * terms[i] + 1 : sum + terms[i];
    apply(Arithmetic::Log);
    for (int64_t i = 0; i < count; ++i) y[first + i * walk.step] = static_cast<T>(tops[i + 1] + terms[i]);
    if (count < kBlock) return;
  }
}

}  // namespace

void scan(ScanOp op, const Lanes& lanes, bool reversed, const void* x, void* y, const CpuContext& cpu) {
  const ScanWalk walk{lanes.length, reversed ? (lanes.length - 1) * lanes.inner : 0,
                      reversed ? -lanes.inner : lanes.inner};
  with_wide_type(lanes.dtype, [&]<class T>(T) {
    const auto* from = static_cast<const T*>(x);
    switch (op) {
      case ScanOp::Sum: return scan_lanes<RunningTotal<T, false>>(lanes, walk, from, y, cpu);
      case ScanOp::Prod: return scan_lanes<RunningTotal<T, true>>(lanes, walk, from, y, cpu);
      case ScanOp::ArgMax: return scan_lanes<RunningExtreme<T, true>>(lanes, walk, from, y, cpu);
      case ScanOp::ArgMin: return scan_lanes<RunningExtreme<T, false>>(lanes, walk, from, y, cpu);
      case ScanOp::LogSumExp:
        if constexpr (std::is_floating_point_v<T>) {
          cpu.split(lanes.count(), 16 * lanes.elements(), [&](Range range, int) {
            for (int64_t lane = range.begin; lane < range.end; ++lane) {
              const int64_t at = lanes.start_of(lane, lanes.length);
              scan_log_sums(walk, from + at, static_cast<T*>(y) + at, *cpu.micro);
            }
          });
        }
    }
  });
}

}  // namespace kiln::kernels
