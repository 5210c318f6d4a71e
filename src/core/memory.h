#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace kiln {

constexpr int64_t kCacheLine = 64;

/// Uninitialised memory aligned to a cache line, on huge pages when it is large. Throws Error when there is none.
std::shared_ptr<std::byte> allocate(int64_t bytes);

}  // namespace kiln
