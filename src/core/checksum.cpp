#include "core/checksum.h"

#include <array>

namespace kiln {
namespace {

constexpr size_t kSlices = 16;

// Table k holds each byte's effect once k further bytes have gone by, so that sixteen lookups are independent.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, kSlices> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ ((remainder & 1) != 0 ? 0xedb88320 : 0);
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

uint32_t crc32(std::span<const std::byte> bytes, uint32_t previous) {
  uint32_t remainder = ~previous;
  for (; bytes.size() >= kSlices; bytes = bytes.subspan(kSlices)) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (size_t i = kSlices; i-- > 0;) {
      const uint32_t carried = i < 4 ? remainder >> (8 * i) & 0xff : 0;
      next ^= kTables[kSlices - 1 - i][std::to_integer<uint32_t>(bytes[i]) ^ carried];
    }
    remainder = next;
  }
  for (std::byte byte : bytes) {
    remainder = (remainder >> 8) ^ kTables[0][(remainder & 0xff) ^ std::to_integer<uint32_t>(byte)];
  }
  return ~remainder;
}

}  // namespace kiln
