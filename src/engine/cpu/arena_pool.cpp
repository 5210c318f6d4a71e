#include "engine/cpu/arena_pool.h"

#include "core/memory.h"

namespace kiln::engine::cpu {

ArenaPool::Lease::Lease(ArenaPool& pool, int64_t bytes) : pool_(pool) {
  {
    const std::scoped_lock lock(pool.mutex_);
    if (!pool.idle_.empty()) {
      block_ = std::move(pool.idle_.back());
      pool.idle_.pop_back();
    }
  }
  if (block_.memory && block_.bytes >= bytes) return;
  // Room to spare, so that slowly growing shapes do not pay for fresh pages on every call.
  const int64_t grown = block_.memory ? bytes + bytes / 2 : bytes;
  block_ = {};
  block_ = {allocate(grown), grown};
}

ArenaPool::Lease::~Lease() {
  const std::scoped_lock lock(pool_.mutex_);
  pool_.idle_.push_back(std::move(block_));
}

}  // namespace kiln::engine::cpu
