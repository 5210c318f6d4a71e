#include "kernels/elementwise/integer_loop.h"

#include <atomic>
#include <utility>

#include "core/elements.h"
#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {
namespace {

constexpr int64_t kBlockBytes = 4096;

template <class T>
using Operands = std::array<const T*, 3>;

// Wide enough not to be promoted to a signed type, whose overflow would be undefined.
template <class T>
auto bits(T value) {
  return static_cast<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>(value);
}

uint64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  for (uint64_t factor = base, left = exponent < 0 ? exponent & 1 : exponent; left != 0; left >>= 1, factor *= factor)
    result *= (left & 1) != 0 ? factor : 1;
  return result;
}

bool compares(IntegerOp op) { return op >= IntegerOp::Equal && op <= IntegerOp::LessEqual; }
bool is_logical(IntegerOp op) { return op >= IntegerOp::LogicalNot && op <= IntegerOp::LogicalXor; }
bool divides(IntegerOp op) { return op == IntegerOp::Div || op == IntegerOp::Rem; }

// Comparisons give bytes, and a choice's first operand is bytes.
template <class T>
void apply(IntegerOp op, const Operands<T>& operands, void* __restrict result, int64_t count, int64_t size) {
  const auto map = [=, a = operands[0], b = operands[1]](auto function) {
    using Result = std::conditional_t<std::is_same_v<decltype(function(T{}, T{})), bool>, uint8_t, T>;
    for (int64_t i = 0; i < count; ++i) static_cast<Result*>(result)[i] = static_cast<Result>(function(a[i], b[i]));
  };
  const auto is_minus_one = [](T b) { return std::is_signed_v<T> && b == static_cast<T>(-1); };
  using enum IntegerOp;
  switch (op) {
    case Copy:
    case Index: return static_cast<void>(std::copy_n(operands[0], count, static_cast<T*>(result)));
    case WrappedIndex: return map([size](T a, T) { return a + (int64_t{a} >> 63 & size); });
    case Neg: return map([](T a, T) { return 0 - bits(a); });
    case Abs: return map([](T a, T) { return a > 0 ? bits(a) : 0 - bits(a); });
    case Not: return map([](T a, T) { return ~a; });
    case Add: return map([](T a, T b) { return bits(a) + bits(b); });
    case Sub: return map([](T a, T b) { return bits(a) - bits(b); });
    case Mul: return map([](T a, T b) { return bits(a) * bits(b); });
    case Div: return map([&](T a, T b) { return is_minus_one(b) ? 0 - bits(a) : bits(a / b); });
    case Rem: return map([&](T a, T b) { return is_minus_one(b) ? 0 : a % b; });
    case Pow: return map([](T a, T b) { return power(a, b); });
    case Maximum: return map([](T a, T b) { return std::max(a, b); });
    case Minimum: return map([](T a, T b) { return std::min(a, b); });
    case And: return map([](T a, T b) { return a & b; });
    case Or: return map([](T a, T b) { return a | b; });
    case Xor: return map([](T a, T b) { return a ^ b; });
    case Equal: return map([](T a, T b) { return a == b; });
    case NotEqual: return map([](T a, T b) { return a != b; });
    case Less: return map([](T a, T b) { return a < b; });
    case LessEqual: return map([](T a, T b) { return a <= b; });
    case LogicalNot:
    case LogicalAnd:
    case LogicalOr:
    case LogicalXor:
      if constexpr (std::is_same_v<T, uint8_t>) {
        if (op == LogicalNot) return map([](T a, T) { return a == 0; });
        if (op == LogicalAnd) return map([](T a, T b) { return std::min(a, b) != 0; });
        if (op == LogicalOr) return map([](T a, T b) { return std::max(a, b) != 0; });
        map([](T a, T b) { return (a == 0) != (b == 0); });
      }
      return;
    case Where: {
      const auto* mask = reinterpret_cast<const uint8_t*>(operands[0]);
      const T* a = operands[1];
      const T* b = operands[2];
      for (int64_t i = 0; i < count; ++i)
        static_cast<T*>(result)[i] = b[i] ^ ((a[i] ^ b[i]) & -static_cast<T>(mask[i] != 0));
    }
  }
}

template <class T>
std::optional<int64_t> first_refused(IntegerOp op, const Operands<T>& operands, int64_t count, int64_t size) {
  if (divides(op) && std::count(operands[1], operands[1] + count, 0) > 0) return 0;
  const int64_t least = op == IntegerOp::WrappedIndex ? -size : 0;
  for (int64_t i = 0; op >= IntegerOp::Index && i < count; ++i) {
    if (bits<int64_t>(operands[0][i]) - bits(least) >= bits(size) - bits(least)) return operands[0][i];
  }
  return std::nullopt;
}

}  // namespace

IntegerLoop::IntegerLoop(IntegerOp op, LoopNest nest, std::vector<DType> dtypes, int64_t size, const CpuContext& cpu)
    : cpu_(cpu),
      op_(op),
      dtypes_(std::move(dtypes)),
      size_(std::max<int64_t>(size, 0)),
      count_(element_count(nest.sizes)) {
  while (nest.strides.size() < 4) nest.strides.insert(nest.strides.end() - 1, Sizes(nest.sizes.size(), 0));
  nest_ = nest.merged(1);
}

// It works in the operands' own type `T`, on them where they lie. Casts, and arithmetic on truth values, go through
// int64.
template <class T>
std::optional<int64_t> IntegerLoop::run_range(void* const* arrays, Range range) const {
  static constexpr int64_t kBlock = kBlockBytes / sizeof(T);
  const size_t last = dtypes_.size() - 1;
  std::array<std::array<T, kBlock>, 4> blocks;
  std::array<const std::byte*, 3> repeated{};
  std::optional<int64_t> refused;
  const auto is_converted = [&](size_t array) {
    const bool is_bytes = array == last ? compares(op_) : array == 0 && op_ == IntegerOp::Where;
    return !is_bytes && dtypes_[array] != DType::Int64 && std::is_same_v<T, int64_t>;
  };
  for_each_run<4>(nest_, range, [&](const auto& at, int64_t length) {
    for (int64_t done = 0; done < length && !refused; done += kBlock) {
      const int64_t count = std::min(kBlock, length - done);
      const auto start = [&](size_t array, size_t place) {
        return static_cast<std::byte*>(arrays[array]) +
               (at[place] + done * nest_.strides[place].back()) * size_of(dtypes_[array]);
      };
      const auto load = [&](size_t i) {
        const int64_t step = nest_.strides[i].back();
        if (step == 1 && !is_converted(i)) return reinterpret_cast<const T*>(start(i, i));
        auto* block = reinterpret_cast<std::byte*>(blocks[i].data());
        const int64_t wanted = step == 0 ? std::min(kBlock, nest_.sizes.back()) : count;
        if (step != 0 || std::exchange(repeated[i], start(i, i)) != start(i, i)) {
          is_converted(i) ? read_elements(dtypes_[i], start(i, i), step, wanted, reinterpret_cast<int64_t*>(block))
                          : copy_run(size_of(dtypes_[i]), wanted, start(i, i), step, block, 1);
        }
        return static_cast<const T*>(blocks[i].data());
      };
      Operands<T> operands;
      for (size_t i = 0; i < operands.size(); ++i) operands[i] = i < last ? load(i) : operands[0];
      refused = first_refused(op_, operands, count, size_);
      if (refused) return;
      if (!is_converted(last)) {
        apply(op_, operands, start(last, 3), count, size_);
        continue;
      }
      apply(op_, operands, blocks[3].data(), count, size_);
      write_elements(reinterpret_cast<const int64_t*>(blocks[3].data()), count, dtypes_[last], start(last, 3), 1);
    }
  });
  return refused;
}

std::optional<int64_t> IntegerLoop::run(void* const* arrays) const {
  const auto run_some = [&](Range range) {
    if (is_logical(op_)) return run_range<uint8_t>(arrays, range);
    switch (op_ == IntegerOp::Copy ? DType::Int64 : *(dtypes_.end() - 2)) {
      case DType::UInt8: return run_range<uint8_t>(arrays, range);
      case DType::Int8: return run_range<int8_t>(arrays, range);
      case DType::Int16: return run_range<int16_t>(arrays, range);
      case DType::Int32: return run_range<int32_t>(arrays, range);
      default: return run_range<int64_t>(arrays, range);
    }
  };
  std::atomic<bool> has_refused = false;
  cpu_.split(count_, static_cast<double>(count_) * (divides(op_) ? 10 : 1), [&](Range range, int) {
    if (run_some(range)) has_refused = true;
  });
  return has_refused ? run_some({0, count_}) : std::nullopt;
}

}  // namespace kiln::kernels
