#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kiln {

/// The CRC-32 of zip and zlib. Pass an earlier result as `previous` to continue it.
uint32_t crc32(std::span<const std::byte> bytes, uint32_t previous = 0);

}  // namespace kiln
