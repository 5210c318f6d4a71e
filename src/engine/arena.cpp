#include "engine/arena.h"

#include "core/format.h"
#include "core/integers.h"
#include "core/memory.h"

namespace kiln::engine {
namespace {

constexpr int64_t kMaxArenaBytes = int64_t{1} << 44;

// The spare line keeps buffers of a round size from lying on the same cache sets.
int64_t padded(int64_t bytes) { return round_up(bytes, kCacheLine) + kCacheLine; }

}  // namespace

int64_t ArenaLayout::take(int64_t bytes) {
  bytes = padded(bytes);
  auto best = gaps_.end();
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
  }
  // With no gap large enough, one at the very end can still be stretched.
  if (best == gaps_.end() && !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_) --best;
  int64_t offset = size_;
  if (best != gaps_.end()) {
    offset = best->first;
    if (best->second > bytes) gaps_[offset + bytes] = best->second - bytes;
    gaps_.erase(best);
  }
  size_ = std::max(size_, offset + bytes);
  require<InputError>(size_ <= kMaxArenaBytes, "This call would need more than the limit of 16 TiB of working memory.");
  return offset;
}

void ArenaLayout::release(int64_t offset, int64_t bytes) {
  auto gap = gaps_.emplace(offset, padded(bytes)).first;
  if (gap != gaps_.begin() && std::prev(gap)->first + std::prev(gap)->second == offset) --gap;
  for (auto next = std::next(gap); next != gaps_.end() && gap->first + gap->second == next->first;
       next = gaps_.erase(next)) {
    gap->second += next->second;
  }
}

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

}  // namespace kiln::engine
