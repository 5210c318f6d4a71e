#include "fuzzing.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "core/checksum.h"
#include "core/elements.h"
#include "kiln/interrupt.h"

// A file may ask for any amount of memory, and the sanitizer's own operator would abort where the real one throws.
void* operator new(size_t bytes) {
  void* block = std::malloc(bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }

extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32:alloc_dealloc_mismatch=0:malloc_context_size=2";
}

namespace kiln::fuzzing {
namespace {

constexpr int64_t kMostElements = 1 << 15;
std::chrono::steady_clock::time_point deadline;

std::optional<std::vector<Tensor>> inputs_for(const MethodSpec& method) {
  std::vector<Tensor> inputs;
  for (const TensorSpec& spec : method.inputs) {
    Sizes shape;
    for (const DynamicSize& size : spec.shape)
      shape.push_back(std::max(size.min, std::min<int64_t>(size.max.value_or(6), 6)));
    if (element_count(shape) > kMostElements) return std::nullopt;
    std::vector<double> values(element_count(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * 7 % 3);
    inputs.push_back(tensor_of(spec.dtype, shape, values));
  }
  return inputs;
}

}  // namespace

std::string as_file(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 || pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes))
    std::abort();
  return "/proc/self/fd/" + std::to_string(descriptor);
}

void allowing_refusals(const std::function<void()>& work) {
  deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
  set_interrupt_check([] { return std::chrono::steady_clock::now() > deadline; });
  try {
    work();
  } catch (const Error&) {           // NOLINT(bugprone-empty-catch)
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  } catch (const Interrupted&) {     // NOLINT(bugprone-empty-catch)
  }
}

void exercise(const Program& program) {
  program.graph_text();
  for (const MethodSpec& method : program.methods()) {
    if (const auto inputs = inputs_for(method)) program.run(method.name, *inputs);
  }
  program.state_dict();
}

void exercise(const Trainer& trainer) {
  for (const MethodSpec& method : trainer.methods()) {
    const auto inputs = inputs_for(method);
    if (inputs && method.name == "step") trainer.step(*inputs);
  }
  trainer.state_dict();
  exercise(trainer.to_program());
}

uint32_t checksum(std::string_view bytes) { return crc32(std::as_bytes(std::span(bytes))); }

}  // namespace kiln::fuzzing
