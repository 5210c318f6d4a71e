#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace kiln::engine {

/// Hands out offsets in one block of memory, reusing those that were released.
class ArenaLayout {
 public:
  int64_t take(int64_t bytes);
  void release(int64_t offset, int64_t bytes);
  int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> gaps_;  // offset to length
  int64_t size_ = 0;
};

/// Working memory: one block for each call in progress, kept for the next.
class ArenaPool {
 public:
  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  class Lease {
   public:
    Lease(ArenaPool& pool, int64_t bytes);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    std::byte* memory() const { return block_.memory.get(); }

   private:
    ArenaPool& pool_;
    Block block_;
  };

 private:
  std::mutex mutex_;
  std::vector<Block> idle_;
};

}  // namespace kiln::engine
