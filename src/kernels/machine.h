#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/memory.h"
#include "core/thread_pool.h"
#include "kernels/microkernels.h"

namespace kiln::kernels {

/// The instruction sets that this CPU runs, from `generic` up to the best.
const std::vector<Microkernels>& supported_instruction_sets();
/// The same, with or without the CPU's extensions for narrow products.
std::vector<Microkernels> find_instruction_sets(bool extended);

/// The best of those that KILN_ISA allows.
const Microkernels& default_instruction_set();

/// Floats that fit in one core's L2 cache.
int64_t l2_floats();

/// Multiply-adds that one core does in a cycle.
double products_per_cycle(const Microkernels& micro);

/// What a kernel is planned for and runs on.
struct Machine {
  const Microkernels* micro;
  ThreadPool pool;

  int threads() const { return pool.threads(); }

  /// How many tasks to make of `items` that cost `cycles` in all: one if waking helpers would not pay, else a few
  /// for each thread, so that a slow thread can be relieved.
  int64_t tasks_for(int64_t items, double cycles) const {
    constexpr double kMinTaskCycles = 2500;
    constexpr int64_t kTasksPerThread = 4;
    const int64_t most = threads() == 1 ? 1 : threads() * kTasksPerThread;
    const int64_t count = std::clamp<int64_t>(static_cast<int64_t>(std::min(cycles / kMinTaskCycles, 1e9)), 1, most);
    return std::min(items, count > threads() ? count / threads() * threads() : count);
  }

  /// The tasks that a thread runs, unless it is relieved of some or relieves another.
  Range own_tasks(int64_t count, int slot) const { return count == 1 ? Range{slot, 1} : share(count, threads(), slot); }

  /// Calls `body(range, slot)` over runs of `items`.
  template <class Body>
  void split(int64_t items, double cycles, const Body& body) const {
    const int64_t tasks = tasks_for(items, cycles);
    pool.run(tasks, [&](int64_t task, int slot) { body(share(items, tasks, task), slot); });
  }
};

/// Lays out a kernel's scratch memory, each area on its own cache lines.
class ScratchPlan {
 public:
  template <class T>
  class Area {
   public:
    Area() = default;
    Area(int64_t offset, int64_t slot_bytes) : offset_(offset), slot_bytes_(slot_bytes) {}
    T* in(std::byte* scratch, int64_t slot = 0) const {
      return reinterpret_cast<T*>(scratch + offset_ + slot * slot_bytes_);
    }

   private:
    int64_t offset_ = 0;
    int64_t slot_bytes_ = 0;
  };

  template <class T = float>
  Area<T> add(int64_t count, int64_t slots = 1) {
    const int64_t slot_bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    bytes_ += slot_bytes * slots;
    return {bytes_ - slot_bytes * slots, slot_bytes};
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

template <class T = float>
using Area = ScratchPlan::Area<T>;

}  // namespace kiln::kernels
