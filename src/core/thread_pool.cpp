#include "core/thread_pool.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/cores.h"
#include "core/format.h"
#include "core/integers.h"
#include "core/memory.h"

namespace kiln {
namespace {

// Long enough to bridge a serial step or the gap between two calls from Python; waking costs about 50 us.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
constexpr int kSpinsPerCheck = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A thread's rounding mode, and whether it flushes denormals.
#if defined(__x86_64__)
uint64_t float_mode() {
  constexpr uint32_t kExceptionFlags = 0x3f;
  return __builtin_ia32_stmxcsr() & ~kExceptionFlags;
}
void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(mode)); }
#elif defined(__aarch64__)
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
uint64_t float_mode() { return std::fegetround(); }
void set_float_mode(uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

// A job is open while its number is odd. A worker signs in before it looks at a job, and the caller waits only
// for those signed in, so a worker that the system has descheduled delays nobody.
class WorkerPool {
 public:
  explicit WorkerPool(int threads) : queues_(threads) {}

  bool try_run(int64_t count, const void* task, ThreadPool::Call call) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (!started_) start_workers();
    task_ = task;
    call_ = call;
    float_mode_ = float_mode();
    for (int thread = 0; thread < std::ssize(queues_); ++thread) {
      const Range own = share(count, std::ssize(queues_), thread);
      queues_[thread].next.store(own.begin, std::memory_order_relaxed);
      queues_[thread].end = own.end;
    }
    ++job_;
    if (sleepers_ > 0) {
      const std::scoped_lock lock(mutex_);
      wake_.notify_all();
    }
    drain(0);
    ++job_;
    for (int64_t spins = 1; signed_in_ > 0; ++spins) {
      relax();
      if (spins % kSpinsPerCheck == 0) std::this_thread::yield();
    }
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  struct alignas(kCacheLine) Queue {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void start_workers() {
    started_ = true;
    try {
      for (int thread = 1; thread < std::ssize(queues_); ++thread)
        std::thread([this, thread] { help(thread); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the others take a missing worker's tasks
    }
  }

  void drain(int thread) {
    for (size_t i = 0; i < queues_.size(); ++i) {
      Queue& queue = queues_[(thread + i) % queues_.size()];
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const int64_t index = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (index < queue.end) call_(task_, index, thread);
      }
    }
  }

  uint64_t await_job(uint64_t seen) {
    uint64_t job = 0;
    const auto arrived = [&] {
      job = job_;
      return job % 2 == 1 && job != seen;
    };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int64_t spins = 1; !arrived(); ++spins) {
      relax();
      if (spins % kSpinsPerCheck != 0) continue;
      if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
        continue;
      }
      std::unique_lock lock(mutex_);
      const uint64_t last = job;
      ++sleepers_;
      wake_.wait(lock, [&] { return job_ != last; });
      --sleepers_;
      return seen;  // spin afresh: the job that woke us may be over, but more are likely to follow
    }
    return job;
  }

  [[noreturn]] void help(int thread) {
    for (uint64_t seen = 0;;) {
      const uint64_t job = await_job(seen);
      if (job == seen) continue;
      seen = job;
      ++signed_in_;
      if (job_ == job) {
        if (float_mode() != float_mode_) set_float_mode(float_mode_);
        drain(thread);
      }
      --signed_in_;
    }
  }

  std::vector<Queue> queues_;
  std::atomic<bool> busy_ = false;
  bool started_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  alignas(kCacheLine) std::atomic<uint64_t> job_ = 0;
  std::atomic<int> signed_in_ = 0;
  std::atomic<int> sleepers_ = 0;
  const void* task_ = nullptr;
  ThreadPool::Call call_ = nullptr;
  /// The caller's, which workers take on so that a result does not depend on the thread.
  uint64_t float_mode_ = 0;
};

// Worker pools live as long as the process. A forked child has none of their threads, so it forgets them.
std::array<std::atomic<WorkerPool*>, kMaxThreads + 1> pools;

WorkerPool& workers_of(int threads) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    for (auto& pool : pools) pool = nullptr;
  });
  WorkerPool* pool = pools[threads].load(std::memory_order_acquire);
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<WorkerPool>(threads);
  return pools[threads].compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  require<InputError>(threads >= 1 && threads <= kMaxThreads, "threads is {}, but must be from 1 to {}.", threads,
                      kMaxThreads);
}

void ThreadPool::dispatch(int64_t count, const void* task, Call call) const {
  if (threads_ > 1 && count > 1 && workers_of(threads_).try_run(count, task, call)) return;
  for (int64_t index = 0; index < count; ++index) call(task, index, 0);
}

}  // namespace kiln
