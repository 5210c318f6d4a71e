#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/memory.h"
#include "core/thread_pool.h"
#include "kernels/runtime/microkernels.h"

namespace kiln::kernels {

/// The vector instruction sets that this CPU runs, from `generic` up to the best, with or without its extensions for
/// narrow products.
std::vector<Microkernels> find_instruction_sets(bool extended);
/// Those with the extensions, and then `amx` if the tiles can be used.
const std::vector<Microkernels>& supported_instruction_sets();

/// The best of those that KILN_ISA allows.
const Microkernels& default_instruction_set();

/// Floats that fit in one core's L2 cache.
int64_t l2_floats();

/// What a kernel is planned for and runs on.
struct CpuContext {
  const Microkernels* micro;
  ThreadPool pool;

  int threads() const { return pool.threads(); }

  /// How many tasks to make of `items` that cost `cycles` in all: one if waking workers would not pay, else a few
  /// for each thread, so that a slow thread can be relieved.
  int64_t tasks_for(int64_t items, double cycles) const {
    constexpr double kMinTaskCycles = 2500;
    constexpr int64_t kTasksPerThread = 4;
    const int64_t most = threads() == 1 ? 1 : threads() * kTasksPerThread;
    const int64_t count = std::clamp<int64_t>(static_cast<int64_t>(std::min(cycles / kMinTaskCycles, 1e9)), 1, most);
    return std::min(items, count > threads() ? count / threads() * threads() : count);
  }

  /// The tasks that a thread runs, unless it is relieved of some or relieves another.
  Range own_tasks(int64_t count, int thread) const {
    return count == 1 ? Range{thread, 1} : share(count, threads(), thread);
  }

  /// Calls `body(range, thread)` over runs of `items`.
  template <class Body>
  void split(int64_t items, double cycles, const Body& body) const {
    const int64_t tasks = tasks_for(items, cycles);
    pool.run(tasks, [&](int64_t task, int thread) { body(share(items, tasks, task), thread); });
  }
};

/// Lays out a kernel's scratch memory, each area on its own cache lines.
class ScratchPlan {
 public:
  template <class T>
  class Area {
   public:
    Area() = default;
    Area(int64_t offset, int64_t copy_bytes) : offset_(offset), copy_bytes_(copy_bytes) {}
    T* in(std::byte* scratch, int64_t copy = 0) const {
      return reinterpret_cast<T*>(scratch + offset_ + copy * copy_bytes_);
    }

   private:
    int64_t offset_ = 0;
    int64_t copy_bytes_ = 0;
  };

  template <class T = float>
  Area<T> add(int64_t count, int64_t copies = 1) {
    const int64_t copy_bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    bytes_ += copy_bytes * copies;
    return {bytes_ - copy_bytes * copies, copy_bytes};
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

template <class T = float>
using Area = ScratchPlan::Area<T>;

}  // namespace kiln::kernels
