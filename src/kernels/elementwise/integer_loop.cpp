#include "kernels/elementwise/integer_loop.h"

#include "core/elements.h"
#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {
namespace {

constexpr int64_t kBlock = 256;
using Block = std::array<int64_t, kBlock>;

uint64_t bits(int64_t value) { return static_cast<uint64_t>(value); }

// Leaves the results in the first block.
void apply(IntegerOp op, std::array<Block, 3>& blocks, int64_t count, int64_t size) {
  const auto map = [&](auto function) {
    for (int64_t i = 0; i < count; ++i) blocks[0][i] = static_cast<int64_t>(function(blocks[0][i], blocks[1][i]));
  };
  using enum IntegerOp;
  using I = int64_t;
  switch (op) {
    case Copy:
    case Index: return;
    case WrappedIndex: return map([size](I a, I) { return a < 0 ? a + size : a; });
    case Neg: return map([](I a, I) { return 0 - bits(a); });
    case Abs: return map([](I a, I) { return a < 0 ? 0 - bits(a) : bits(a); });
    case Not: return map([](I a, I) { return ~a; });
    case Add: return map([](I a, I b) { return bits(a) + bits(b); });
    case Sub: return map([](I a, I b) { return bits(a) - bits(b); });
    case Mul: return map([](I a, I b) { return bits(a) * bits(b); });
    case Div: return map([](I a, I b) { return b == -1 ? 0 - bits(a) : bits(a / b); });
    case Rem: return map([](I a, I b) { return b == -1 ? 0 : a % b; });
    case Maximum: return map([](I a, I b) { return std::max(a, b); });
    case Minimum: return map([](I a, I b) { return std::min(a, b); });
    case And: return map([](I a, I b) { return a & b; });
    case Or: return map([](I a, I b) { return a | b; });
    case Xor: return map([](I a, I b) { return a ^ b; });
    case Equal: return map([](I a, I b) { return a == b; });
    case NotEqual: return map([](I a, I b) { return a != b; });
    case Less: return map([](I a, I b) { return a < b; });
    case LessEqual: return map([](I a, I b) { return a <= b; });
    case Where:
      for (int64_t i = 0; i < count; ++i) blocks[0][i] = blocks[0][i] != 0 ? blocks[1][i] : blocks[2][i];
  }
}

bool divides(IntegerOp op) { return op == IntegerOp::Div || op == IntegerOp::Rem; }

std::optional<int64_t> first_refused(IntegerOp op, const std::array<Block, 3>& blocks, int64_t count, int64_t size) {
  if (divides(op) && std::count(blocks[1].begin(), blocks[1].begin() + count, 0) > 0) return 0;
  const int64_t least = op == IntegerOp::WrappedIndex ? -size : 0;
  for (int64_t i = 0; op >= IntegerOp::Index && i < count; ++i) {
    if (blocks[0][i] < least || blocks[0][i] >= size) return blocks[0][i];
  }
  return std::nullopt;
}

}  // namespace

IntegerLoop::IntegerLoop(IntegerOp op, LoopNest nest, std::vector<DType> dtypes, int64_t size, const CpuContext& cpu)
    : cpu_(cpu), op_(op), dtypes_(std::move(dtypes)), size_(size), count_(element_count(nest.sizes)) {
  while (nest.strides.size() < 4) nest.strides.insert(nest.strides.end() - 1, Sizes(nest.sizes.size(), 0));
  nest_ = nest.merged(1);
}

std::optional<int64_t> IntegerLoop::run_range(void* const* arrays, Range range) const {
  const size_t operands = dtypes_.size() - 1;
  std::array<Block, 3> blocks;
  std::fill_n(blocks[1].begin(), std::min(range.size(), kBlock), 0);
  std::optional<int64_t> refused;
  for_each_run<4>(nest_, range, [&](const auto& at, int64_t length) {
    for (int64_t done = 0; done < length && !refused; done += kBlock) {
      const int64_t count = std::min(kBlock, length - done);
      const auto start = [&](size_t array, size_t place) {
        return static_cast<std::byte*>(arrays[array]) +
               (at[place] + done * nest_.strides[place].back()) * size_of(dtypes_[array]);
      };
      for (size_t i = 0; i < operands; ++i)
        read_elements(dtypes_[i], start(i, i), nest_.strides[i].back(), count, blocks[i].data());
      refused = first_refused(op_, blocks, count, size_);
      if (refused) return;
      apply(op_, blocks, count, size_);
      write_elements(blocks[0].data(), count, dtypes_.back(), start(operands, 3), nest_.strides[3].back());
    }
  });
  return refused;
}

std::optional<int64_t> IntegerLoop::run(void* const* arrays) const {
  if (divides(op_) || op_ >= IntegerOp::Index) return run_range(arrays, {0, count_});
  cpu_.split(count_, 2.0 * static_cast<double>(count_), [&](Range range, int) { run_range(arrays, range); });
  return std::nullopt;
}

}  // namespace kiln::kernels
