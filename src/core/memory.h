#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace kiln {

constexpr int64_t kCacheLine = 64;

/// Uninitialised memory aligned to a cache line, on huge pages when it is large. Throws Error when there is none.
std::shared_ptr<std::byte> allocate(int64_t bytes);

/// Zeros that, when they are many, take no memory until they are written.
std::shared_ptr<std::byte> allocate_zeros(int64_t bytes);

/// Gives the first `bytes` back to the system ahead of the rest, if `allocate` made them and nobody else holds them.
/// They must not be read again.
void discard_start(const std::shared_ptr<std::byte>& memory, int64_t bytes);

}  // namespace kiln
