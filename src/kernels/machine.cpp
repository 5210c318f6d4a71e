#include "kernels/machine.h"

#include <unistd.h>

#include <cstdlib>

#include "core/format.h"

namespace kiln::kernels {

// clang-format off
namespace generic { Microkernels make_table(); }
namespace avx2 { Microkernels make_table(); }
namespace avx512 { Microkernels make_table(); }
// clang-format on

const std::vector<Microkernels>& supported_instruction_sets() {
  static const std::vector<Microkernels> sets = [] {
    std::vector<Microkernels> found{generic::make_table()};
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2::make_table());
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      found.push_back(avx512::make_table());
    }
#endif
    return found;
  }();
  return sets;
}

const Microkernels& default_instruction_set() {
  const std::vector<Microkernels>& sets = supported_instruction_sets();
  const char* setting = std::getenv("KILN_ISA");
  if (setting == nullptr || *setting == '\0') return sets.back();
  const std::string_view cap = setting;
  require<InputError>(cap == "generic" || cap == "avx2" || cap == "avx512" || cap == "neon",
                      "KILN_ISA is '{}', but must be generic, avx2, avx512 or neon.", cap);
  for (const Microkernels& set : sets) {
    if (cap == set.name) return set;
  }
  return cap == "neon" ? sets.front() : sets.back();
}

int64_t l2_floats() {
  static const int64_t floats = [] {
    constexpr int64_t kLeast = int64_t{256} << 10;
    int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp(bytes > 0 ? bytes : 2 * kLeast, kLeast, 8 * kLeast) / 4;
  }();
  return floats;
}

}  // namespace kiln::kernels
