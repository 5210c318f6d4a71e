#pragma once

#include <cstdint>

namespace kiln {

/// Runs tasks on the caller and on worker threads, which spin between tasks and sleep when idle.
/// A task's result must not depend on the thread that runs it; one thread count then always gives the same bits.
class ThreadPool {
 public:
  /// The process's pool of that size, counting the caller. Its workers start on first use, and again after a fork.
  explicit ThreadPool(int threads);

  int threads() const { return threads_; }

  /// Calls `task(index, thread)` for each index below `count`. No two tasks that run together share a `thread`, which
  /// is below `threads()`. Each thread starts on its own run of indices, so it tends to keep the rows it produced.
  /// While another caller has the workers, the tasks all run on this thread. A task must not throw.
  template <class Task>
  void run(int64_t count, const Task& task) const {
    if (count == 1) return task(0, 0);
    dispatch(count, &task,
             [](const void* erased, int64_t index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }

  using Call = void (*)(const void* task, int64_t index, int thread);

 private:
  void dispatch(int64_t count, const void* task, Call call) const;

  int threads_;
};

}  // namespace kiln
