#include "engine/cpu/result_pool.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "core/memory.h"
#include "core/strides.h"
#include "engine/cpu/arena_pool.h"

namespace kiln::engine::cpu {
namespace {

// The heap keeps smaller blocks by itself.
constexpr int64_t kLeastBytes = int64_t{128} << 10;
constexpr int64_t kMostIdleBytes = int64_t{64} << 20;

}  // namespace

struct ResultPool::Idle {
  using Block = ArenaPool::Block;

  // One that is asked for in vain shows that sizes have changed, so the oldest then goes.
  Block take(int64_t wanted) {
    const std::scoped_lock lock(mutex);
    const auto found = std::ranges::find(blocks, wanted, &Block::bytes);
    if (blocks.empty()) return {};
    const auto leaving = found != blocks.end() ? found : blocks.begin();
    Block block = std::move(*leaving);
    blocks.erase(leaving);
    bytes -= block.bytes;
    return block.bytes == wanted ? block : Block();
  }

  void keep(Block block) {
    const std::scoped_lock lock(mutex);
    if (bytes + block.bytes > kMostIdleBytes) return;
    bytes += block.bytes;
    blocks.push_back(std::move(block));
  }

  std::mutex mutex;
  std::deque<Block> blocks;
  int64_t bytes = 0;
};

ResultPool::ResultPool() : idle_(std::make_shared<Idle>()) {}

Tensor ResultPool::take(DType dtype, const Sizes& shape) {
  const int64_t count = element_count(shape);
  if (count > kMostIdleBytes / size_of(dtype) || count * size_of(dtype) < kLeastBytes)
    return Tensor::empty(dtype, shape);
  const int64_t bytes = count * size_of(dtype);
  Idle::Block block = idle_->take(bytes);
  if (!block.memory) block = {allocate(bytes), bytes};
  std::byte* first = block.memory.get();
  auto give_back = [pool = std::weak_ptr(idle_), block = std::move(block)](std::byte* /*first*/) mutable {
    if (const std::shared_ptr<Idle> idle = pool.lock()) idle->keep(std::move(block));
  };
  return {dtype, shape, std::shared_ptr<std::byte>(first, std::move(give_back))};
}

}  // namespace kiln::engine::cpu
