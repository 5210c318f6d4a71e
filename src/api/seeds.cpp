#include "api/seeds.h"

#include <unistd.h>

#include <random>

#include "core/elements.h"
#include "kiln/program.h"

namespace kiln {
namespace {

std::atomic<uint64_t (*)()> seed_source = nullptr;
const pid_t kFirstProcess = getpid();

int64_t drawn_seed() {
  const auto source = seed_source.load();
  std::random_device entropy;
  const uint64_t bits = source != nullptr ? source() : uint64_t{entropy()} << 32 | entropy();
  // Forked children all inherit the source in one state.
  return static_cast<int64_t>((bits ^ static_cast<uint64_t>(getpid() - kFirstProcess) << 32) | uint64_t{1} << 63);
}

}  // namespace

void set_seed_source(uint64_t (*source)()) { seed_source = source; }

namespace detail {

void SeedDrawer::arm(const State& state) {
  is_armed_ = state.contains(kRandomState) && elements_of<int64_t>(state.at(kRandomState).value).at(0) < 0;
}

void SeedDrawer::settle(std::mutex& mutex, const std::function<void(int64_t)>& store) {
  if (!is_armed_ || settled_process_ == getpid()) return;
  const int64_t seed = drawn_seed();
  const std::scoped_lock lock(mutex);
  if (!is_armed_ || settled_process_ == getpid()) return;
  store(seed);
  settled_process_ = getpid();
}

Tensor random_state(int64_t seed) { return tensor_of<int64_t>(DType::Int64, {2}, {seed, 0}); }

}  // namespace detail
}  // namespace kiln
