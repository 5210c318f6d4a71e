#include "core/memory.h"

#include <sys/mman.h>

#include <cstdlib>

#include "core/format.h"
#include "core/integers.h"

namespace kiln {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

[[noreturn]] void out_of_memory(int64_t bytes) { fail("Out of memory: could not allocate {} bytes.", bytes); }

// A mapping of its own goes back to the system when freed, which a heap block between live ones does not.
std::shared_ptr<std::byte> map_huge_pages(int64_t bytes) {
  const auto length = static_cast<size_t>(bytes + kHugePage);
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) out_of_memory(bytes);
  const auto address = reinterpret_cast<intptr_t>(mapping);
  std::byte* aligned = static_cast<std::byte*>(mapping) + (round_up(address, kHugePage) - address);
#ifdef MADV_HUGEPAGE
  madvise(aligned, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return {aligned, [mapping, length](std::byte*) { munmap(mapping, length); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) {
#ifdef KILN_SANITIZED
  constexpr bool kUseMappings = false;  // the sanitizer watches only the heap
#else
  constexpr bool kUseMappings = true;
#endif
  if (kUseMappings && bytes >= kHugePage) return map_huge_pages(bytes);
  void* block = nullptr;
  if (posix_memalign(&block, kCacheLine, bytes > 0 ? bytes : 1) != 0) out_of_memory(bytes);
  return {static_cast<std::byte*>(block), [](std::byte* pointer) { std::free(pointer); }};
}

}  // namespace kiln
