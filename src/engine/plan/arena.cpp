#include "engine/plan/arena.h"

#include "core/format.h"
#include "core/integers.h"
#include "core/memory.h"

namespace kiln::engine {
namespace {

constexpr int64_t kMaxArenaBytes = int64_t{1} << 44;

// The spare line keeps buffers of a round size from lying on the same cache sets.
int64_t padded(int64_t bytes) { return round_up(bytes, kCacheLine) + kCacheLine; }

// Hands out offsets in one block of memory, reusing those that were released.
class ArenaLayout {
 public:
  int64_t take(int64_t bytes);
  void release(int64_t offset, int64_t bytes);
  int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> gaps_;  // offset to length
  int64_t size_ = 0;
};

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

}  // namespace

ArenaPlacement place_buffers(const Plan& plan, SymbolValues symbols) {
  ArenaLayout layout;
  std::vector<int> touches(plan.buffers.size());
  const auto each_arena_buffer = [&](const Step& step, auto visit) {
    for (const std::vector<View>* views : {&step.reads, &step.writes}) {
      for (const View& view : *views) {
        if (plan.buffers[view.buffer].storage == Storage::Arena) visit(view.buffer);
      }
    }
  };
  for (const Step& step : plan.steps) each_arena_buffer(step, [&](int buffer) { ++touches[buffer]; });
  Sizes offsets(plan.buffers.size(), 0);
  Sizes bytes(plan.buffers.size(), -1);
  Sizes shape;
  for (const Step& step : plan.steps) {
    each_arena_buffer(step, [&](int buffer) {
      if (bytes[buffer] >= 0) return;
      const Type& type = plan.buffers[buffer].type;
      shape.clear();
      for (const Dim& size : type.shape) shape.push_back(size.evaluate(symbols));
      bytes[buffer] = element_count(shape) * size_of(type.dtype);
      offsets[buffer] = layout.take(bytes[buffer]);
    });
    each_arena_buffer(step, [&](int buffer) {
      if (--touches[buffer] == 0) layout.release(offsets[buffer], bytes[buffer]);
    });
  }
  return {std::move(offsets), layout.size()};
}

}  // namespace kiln::engine
