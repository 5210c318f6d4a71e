#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace kiln::engine::cpu {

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

}  // namespace kiln::engine::cpu
