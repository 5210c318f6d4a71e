#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "core/format.h"
#include "core/integers.h"

namespace kiln {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

[[noreturn]] void out_of_memory(int64_t bytes) { fail("Out of memory: could not allocate {} bytes.", bytes); }

#ifdef KILN_SANITIZED
constexpr bool kUseMappings = false;  // the sanitizer watches only the heap
#else
constexpr bool kUseMappings = true;
#endif

// A mapping of its own goes back to the system when freed, which a heap block between live ones does not.
struct Mapping {
  explicit Mapping(int64_t bytes)
      : length(bytes), start(mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (start == MAP_FAILED) out_of_memory(bytes);
  }
  void operator()(std::byte* /*first*/) const { munmap(start, length); }

  size_t length;
  void* start;
};

struct HeapBlock {
  void operator()(std::byte* first) const { std::free(first); }
};

std::shared_ptr<std::byte> map_huge_pages(int64_t bytes) {
  const Mapping mapping(bytes + kHugePage);
  const auto address = reinterpret_cast<intptr_t>(mapping.start);
  std::byte* aligned = static_cast<std::byte*>(mapping.start) + (round_up(address, kHugePage) - address);
#ifdef MADV_HUGEPAGE
  madvise(aligned, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return {aligned, mapping};
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) {
  if (kUseMappings && bytes >= kHugePage) return map_huge_pages(bytes);
  void* block = nullptr;
  if (posix_memalign(&block, kCacheLine, bytes > 0 ? bytes : 1) != 0) out_of_memory(bytes);
  return {static_cast<std::byte*>(block), HeapBlock()};
}

std::shared_ptr<std::byte> allocate_zeros(int64_t bytes) {
  constexpr int64_t kLeastMapped = int64_t{256} << 10;
  if (kUseMappings && bytes >= kLeastMapped) {
    const Mapping mapping(bytes);
    return {static_cast<std::byte*>(mapping.start), mapping};
  }
  std::shared_ptr<std::byte> memory = allocate(bytes);
  std::memset(memory.get(), 0, bytes);
  return memory;
}

void discard_start(const std::shared_ptr<std::byte>& memory, int64_t bytes) {
  const bool is_mapped = std::get_deleter<Mapping>(memory) != nullptr;
  if (memory.use_count() != 1 || (!is_mapped && std::get_deleter<HeapBlock>(memory) == nullptr)) return;
  // A freed heap block may never be used again, so its pages go too.
  const int64_t page = is_mapped ? kHugePage : sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<intptr_t>(memory.get());
  const int64_t skipped = round_up(address, page) - address;
  if (bytes - skipped >= page) madvise(memory.get() + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}

}  // namespace kiln
