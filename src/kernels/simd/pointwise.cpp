// The interpreter of a fused loop's formula.
#include "kernels/simd/arithmetic.h"
#include "kernels/simd/table.h"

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

}  // namespace

void add_pointwise_kernels(Microkernels& table) {
  add_arithmetic(table);
  add_transfers<Transfer::Load, Transfer::Store, Transfer::Sum, Transfer::SumFloat64, Transfer::End>(table);
  table.run_formula = run_formula;
}

}  // namespace kiln::kernels::KILN_ISA
