#include "kernels/runtime/cpu_context.h"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <cstdlib>
#include <optional>
#include <span>

#include "core/format.h"
#include "kernels/runtime/self_check.h"

namespace kiln::kernels {

// clang-format off
namespace generic { Microkernels make_table(Extensions); }
namespace avx2 { Microkernels make_table(Extensions); }
namespace avx512 { Microkernels make_table(Extensions); }
namespace neon { Microkernels make_table(Extensions); }
// clang-format on

namespace {

#if defined(__x86_64__)
struct CpuidRegisters {
  unsigned eax, ebx, ecx, edx;
};

CpuidRegisters extended_features(unsigned subleaf) {
  CpuidRegisters found{};
  __get_cpuid_count(7, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

// The tables' rates are for two full-width instructions a cycle.
Microkernels with_this_cpus_rates(Microkernels table) {
  for (MatrixKernel& kernel : std::span(table.matrix_kernels, table.matrix_kernel_count)) {
    // Zen 4 runs a 512-bit instruction as two halves, and Intel's bfloat16 product is slower than its FMA.
    if (__builtin_cpu_is("amdfam19h")) kernel.rate /= 2;
    if (__builtin_cpu_is("intel") && kernel.input == Format::BFloat16 && kernel.step_words == 1) kernel.rate /= 4;
  }
  for (DynamicKernel& kernel : std::span(table.dynamic_kernels, table.dynamic_kernel_count)) {
    if (__builtin_cpu_is("amdfam19h")) kernel.rate /= 2;
  }
  return table;
}

void add_vector_sets(std::vector<Microkernels>& sets, bool extended) {
  const unsigned eax = extended_features(1).eax;
  const bool has_avx_vnni = (eax >> 4 & 1) != 0;
  const bool has_avx512_bf16 = (eax >> 5 & 1) != 0;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back(avx2::make_table({.byte_products = extended && has_avx_vnni}));
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"))
    sets.push_back(with_this_cpus_rates(
        avx512::make_table({extended && __builtin_cpu_supports("avx512vnni"), extended && has_avx512_bf16})));
}

// Linux gives a process the tiles' state only on request, and refuses if some thread's signal stack is too small for
// it.
bool may_use_tiles() {
#if defined(__linux__)
  constexpr unsigned kBFloat16TilesAndBytes = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  const unsigned edx = extended_features(0).edx;
  return (edx & kBFloat16TilesAndBytes) == kBFloat16TilesAndBytes && __builtin_cpu_supports("avx512vnni") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::optional<Microkernels> find_tiles() {
  if (!may_use_tiles()) return std::nullopt;
  Microkernels table =
      with_this_cpus_rates(avx512::make_table({.byte_products = true, .byte_matrices = true, .bf16_matrices = true}));
  table.name = "amx";
  return table.lanes > 0 && kernels_agree(table) ? std::optional(table) : std::nullopt;
}
#elif defined(__aarch64__)
Extensions arm_extensions() {
#if defined(__linux__)
  constexpr int kDotProductBit = 20;
  constexpr int kByteMatrixBit = 13;
  constexpr int kBFloat16Bit = 14;
  const bool has_bf16 = (getauxval(AT_HWCAP2) >> kBFloat16Bit & 1) != 0;
  return {(getauxval(AT_HWCAP) >> kDotProductBit & 1) != 0, has_bf16, (getauxval(AT_HWCAP2) >> kByteMatrixBit & 1) != 0,
          has_bf16};
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool has_bf16 = has("hw.optional.arm.FEAT_BF16");
  return {has("hw.optional.arm.FEAT_DotProd"), has_bf16, has("hw.optional.arm.FEAT_I8MM"), has_bf16};
#else
  return {};
#endif
}

void add_vector_sets(std::vector<Microkernels>& sets, bool extended) {
  sets.push_back(neon::make_table(extended ? arm_extensions() : Extensions()));
}
#else
void add_vector_sets(std::vector<Microkernels>& /*sets*/, bool /*extended*/) {}
#endif

#if !defined(__x86_64__)
std::optional<Microkernels> find_tiles() { return std::nullopt; }
#endif

const std::vector<Microkernels>& vector_sets() {
  static const std::vector<Microkernels> sets = find_instruction_sets(true);
  return sets;
}

}  // namespace

std::vector<Microkernels> find_instruction_sets(bool extended) {
  std::vector<Microkernels> sets{generic::make_table({})};
  add_vector_sets(sets, extended);
  std::erase_if(sets, [](const Microkernels& set) { return set.lanes == 0; });  // left out by KILN_NATIVE
  return sets;
}

const std::vector<Microkernels>& supported_instruction_sets() {
  static const std::vector<Microkernels> sets = [] {
    std::vector<Microkernels> found = vector_sets();
    if (const std::optional<Microkernels> tiles = find_tiles()) found.push_back(*tiles);
    return found;
  }();
  return sets;
}

const Microkernels& default_instruction_set() {
  const char* setting = std::getenv("KILN_ISA");
  const std::string_view cap = setting == nullptr || *setting == '\0' ? "amx" : setting;
  if (cap == "amx") return supported_instruction_sets().back();
  require<InputError>(cap == "generic" || cap == "avx2" || cap == "avx512" || cap == "neon",
                      "KILN_ISA is '{}', but must be generic, avx2, avx512, amx or neon.", cap);
  for (const Microkernels& set : vector_sets()) {
    if (cap == set.name) return set;
  }
  return cap == "avx512" ? vector_sets().back() : vector_sets().front();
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
