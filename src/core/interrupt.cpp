#include "core/interrupt.h"

#include <atomic>
#include <chrono>

namespace kiln {
namespace {

constexpr auto kInterval = std::chrono::milliseconds(100);

std::atomic<bool (*)()> check = nullptr;
thread_local std::chrono::steady_clock::time_point next_check;
thread_local int guards = 0;

}  // namespace

void set_interrupt_check(bool (*should_stop)()) { check = should_stop; }

void stop_if_asked() {
  const auto should_stop = check.load(std::memory_order_relaxed);
  if (should_stop == nullptr || guards > 0) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_check) return;
  next_check = now + kInterval;
  if (should_stop()) throw Interrupted();  // NOLINT(bugprone-std-exception-baseclass)
}

Uninterruptible::Uninterruptible() { ++guards; }
Uninterruptible::~Uninterruptible() { --guards; }

}  // namespace kiln
