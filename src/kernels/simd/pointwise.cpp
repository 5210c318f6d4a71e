#include "kernels/simd/arithmetic.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Each step is a function that takes the held vectors as arguments and ends in a call of the next, which the compiler
// makes a jump. So they stay in registers, and a step costs little more than loading its other operands.
template <int... kIndex>
struct Interpreter {
  template <int>
  using Held = Vec;
  using Code = void (*)(const FormulaStep*, const int64_t* offsets, int64_t left, Held<kIndex>... held);
  static constexpr bool kSingle = sizeof...(kIndex) == 1;

  KILN_INLINE static void run(const FormulaStep* step, const int64_t* offsets, int64_t left, Held<kIndex>... held) {
    reinterpret_cast<Code>(step->code.entries[kSingle ? 1 : 0])(step, offsets, left, held...);
  }

  KILN_INLINE static float* address(const FormulaOperand& operand, const int64_t* offsets) {
    return operand.first + offsets[static_cast<int>(operand.motion)];
  }

  template <Arithmetic kOperation, int kHeld>
  [[gnu::flatten]] static void compute(const FormulaStep* step, const int64_t* offsets, int64_t left,
                                       Held<kIndex>... held) {
    const Part part(kSingle ? left : kLanes);
    const float* first = address(step->operands[0], offsets);
    const float* second = address(step->operands[1], offsets);
    const auto result = [&](Vec own, int64_t at) __attribute__((always_inline)) {
      const Vec p = operand_count(kOperation) > 1 ? part.load(first + at) : own;
      const Vec q = operand_count(kOperation) > 2 ? part.load(second + at) : own;
      return apply<kOperation>(kHeld == 0 ? own : p, kHeld == 0 ? p : (kHeld == 1 ? own : q), kHeld == 2 ? own : q);
    };
    run(step + 1, offsets, left, result(held, int64_t{kIndex} * kLanes)...);
  }

  template <int kOperands, int kHeld>
  static void call_map(const FormulaStep* step, const int64_t* offsets, int64_t left, Held<kIndex>... held) {
    {  // the arrays end before the jump to the next step
      Vec own[] = {held...};
      Vec parts[2];
      const void* others[2] = {};
      for (int i = 0; i < kOperands - 1; ++i) {
        others[i] = address(step->operands[i], offsets);
        if (!kSingle) continue;
        parts[i] = Part(left).load(static_cast<const float*>(others[i]));
        others[i] = parts + i;
      }
      step->code.map(kHeld == 0 ? own : others[0], kHeld == 1 ? own : others[kHeld / 2], kHeld == 2 ? own : others[1],
                     own, sizeof...(kIndex));
      ((held = own[kIndex]), ...);
    }
    run(step + 1, offsets, left, held...);
  }

  template <Transfer kTransfer>
  static void transfer(const FormulaStep* step, const int64_t* offsets, int64_t left, Held<kIndex>... held) {
    if (kTransfer == Transfer::End) return;
    const Part part(kSingle ? left : kLanes);
    float* place = address(step->operands[0], offsets);
    const auto moved = [&](Vec own, float* at) __attribute__((always_inline)) {
      if (kTransfer == Transfer::Load) return part.load(at);
      using V = std::conditional_t<kTransfer == Transfer::SumFloat64, Doubles, Vec>;
      part.store(at, kTransfer == Transfer::Store ? own : bit_cast<Vec>(bit_cast<V>(part.load(at)) + bit_cast<V>(own)));
      return own;
    };
    ((held = moved(held, place + int64_t{kIndex} * kLanes)), ...);
    run(step + 1, offsets, left, held...);
  }

  KILN_INLINE static void start(const FormulaStep* steps, const int64_t* offsets, int64_t left) {
    run(steps, offsets, left, Held<kIndex>{}...);
  }
};

using Group = Interpreter<0, 1, 2, 3, 4, 5, 6, 7>;
using Single = Interpreter<0>;
static_assert(kHeldVectors == 8, "as many as the calling convention passes in registers");

void run_formula(const FormulaRun& run) {
  constexpr int64_t kGroup = int64_t{kHeldVectors} * kLanes;
  constexpr int64_t kAhead = 512;
  int64_t offsets[3] = {};
  int64_t& done = offsets[static_cast<int>(Motion::Linear)];
  int64_t& phase = offsets[static_cast<int>(Motion::Periodic)];
  const auto advance = [&](int64_t count) {
    done += count;
    phase += phase + count >= run.period ? count - run.period : count;
  };
  for (; done + kGroup <= run.count; advance(kGroup)) {
    for (int64_t stream = 0; stream < run.stream_count; ++stream) {
      KILN_UNROLL
      for (int64_t at = 0; at < kGroup; at += kMaxLanes) __builtin_prefetch(run.streams[stream] + done + kAhead + at);
    }
    Group::start(run.steps, offsets, kGroup);
  }
  for (; done < run.count; advance(kLanes)) Single::start(run.steps, offsets, run.count - done);
}

KILN_INLINE void set_entries(StepCode& code, Group::Code group, Single::Code single) {
  code.entries[0] = reinterpret_cast<void (*)()>(group);
  code.entries[1] = reinterpret_cast<void (*)()>(single);
}

template <int kNumber = 0>
void add_arithmetic(Microkernels& table) {
  constexpr auto kOperation = static_cast<Arithmetic>(kNumber / 3);
  constexpr int kOperands = operand_count(kOperation);
  constexpr int kHeld = kNumber % 3;
  if constexpr (kHeld < kOperands) {
    StepCode& code = table.arithmetic[kNumber / 3][kHeld];
    StepCode& wide_code = table.float64_arithmetic[kNumber / 3][kHeld];
    set_entries(wide_code, Group::call_map<kOperands, kHeld>, Single::call_map<kOperands, kHeld>);
    if constexpr (is_inlined(kOperation)) {
      set_entries(code, Group::compute<kOperation, kHeld>, Single::compute<kOperation, kHeld>);
    } else {
      set_entries(code, Group::call_map<kOperands, kHeld>, Single::call_map<kOperands, kHeld>);
    }
  }
  if constexpr (kNumber + 1 < 3 * kArithmeticCount) add_arithmetic<kNumber + 1>(table);
}

template <Transfer... kTransfer>
void add_transfers(Microkernels& table) {
  (set_entries(table.transfers[static_cast<int>(kTransfer)], Group::transfer<kTransfer>, Single::transfer<kTransfer>),
   ...);
}

template <Vec kFunction(Vec)>
[[gnu::flatten]] void map_in_place(Rows<float> values, int64_t rows, int64_t columns) {
  if (values.offsets == nullptr && values.stride == columns) {
    columns *= rows;
    rows = 1;
  }
  // A narrow tile's rows are too short to pay for a loop each.
  const bool is_narrow = columns == 2 * int64_t{kLanes} && values.offsets == nullptr;
  for (float* first = values.first; is_narrow && rows > 0; --rows, first += values.stride) {
    const Vec left = kFunction(load(first));
    const Vec right = kFunction(load(first + kLanes));
    store(first, left);
    store(first + kLanes, right);
  }
  for (int64_t row = 0; row < rows; ++row) {
    float* first = row_at(values, row);
    for_each_vector(columns, [&](int64_t i, Part part) { part.store(first + i, kFunction(part.load(first + i))); });
  }
}

// Sums every `stride`th vector in four chains, which hides latency and shortens the path of rounding errors.
KILN_INLINE Vec sum_vectors(const float* first, int64_t count, int64_t stride, Part part) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    KILN_UNROLL
    for (int chain = 0; chain < 4; ++chain) sums[chain] += part.load(first + (i + chain) * stride);
  }
  for (; i < count; ++i) sums[0] += part.load(first + i * stride);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void add_row_sums(const float* block, int64_t rows, int64_t columns, double* totals, int64_t totals_step) {
  const int64_t whole = columns / kLanes;
  for (int64_t row = 0; row < rows; ++row, block += columns) {
    const Vec rest = Part(columns % kLanes).load(block + whole * kLanes);
    totals[row * totals_step] += sum_of_lanes(sum_vectors(block, whole, kLanes, Part(kLanes)) + rest);
  }
}

void add_up_rows(Rows<const float> block, int64_t rows, int64_t columns, float* totals) {
  for_each_vector(columns, [&](int64_t i, Part part) {
    part.store(totals + i, part.load(totals + i) + sum_vectors(block.first + i, rows, block.stride, part));
  });
}

void add_column_sums(const float* block, int64_t rows, int64_t columns, double* totals) {
  using Totals = double __attribute__((vector_size(kLanes * 8)));
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    const Vec sums = sum_vectors(block + column, rows, columns, Part(kLanes));
    Totals total;
    __builtin_memcpy(&total, totals + column, sizeof total);
    total += __builtin_convertvector(sums, Totals);
    __builtin_memcpy(totals + column, &total, sizeof total);
  }
  if (column == columns) return;
  const Vec sums = sum_vectors(block + column, rows, columns, Part(columns - column));
  for (int i = 0; column + i < columns; ++i) totals[column + i] += sums[i];
}

}  // namespace

void activate(Activation activation, Rows<float> values, int64_t rows, int64_t columns) {
  switch (activation) {
    case Activation::Sigmoid: return map_in_place<sigmoid>(values, rows, columns);
    case Activation::Silu:
#if defined(KILN_AVX512)
      // AMD's divider is fast, and works beside the FMA pipes.
      if (__builtin_cpu_is("amd")) return map_in_place<silu_by_division>(values, rows, columns);
#endif
      return map_in_place<silu>(values, rows, columns);
    case Activation::Gelu: return map_in_place<gelu>(values, rows, columns);
    case Activation::GeluTanh: return map_in_place<gelu_tanh>(values, rows, columns);
    case Activation::HardSwish: return map_in_place<hardswish>(values, rows, columns);
    default: return;
  }
}

void add_pointwise_kernels(Microkernels& table) {
  add_arithmetic(table);
  add_transfers<Transfer::Load, Transfer::Store, Transfer::Sum, Transfer::SumFloat64, Transfer::End>(table);
  table.run_formula = run_formula;
  table.add_row_sums = add_row_sums;
  table.add_up_rows = add_up_rows;
  table.add_column_sums = add_column_sums;
}

}  // namespace kiln::kernels::KILN_ISA
