#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "ir/module.h"

namespace kiln::detail {

/// A negative seed stands for none. Its program draws one when first called, as eager would draw its noise then.
class SeedDrawer {
 public:
  /// Draws if the state has random operators and no seed.
  void arm(const State& state);
  void arm_like(const SeedDrawer& other) { is_armed_ = other.is_armed_.load(); }
  void draw_again() { settled_process_ = 0; }
  void disarm() { is_armed_ = false; }

  /// Gives the state a seed, unless this process has done so since it was armed. The mutex guards the state, and is not
  /// held while the source runs, which may well be the user's code.
  void settle(std::mutex& mutex, const std::function<void(int64_t seed)>& store);

 private:
  std::atomic<bool> is_armed_ = false;
  std::atomic<int> settled_process_ = 0;
};

/// The value of `kRandomState` before any call.
Tensor random_state(int64_t seed);

}  // namespace kiln::detail
