#pragma once

#include "kernels/simd/formats.h"

// The instructions that add the products of a word's bytes to a 32-bit sum. An extension's instruction is written as
// assembly, so that the compiler is never told of the extension and cannot use it elsewhere. The tests' generic vectors
// imitate x86's instructions and Arm's.
#if defined(KILN_AVX512) || defined(KILN_AVX2)
#define KILN_X86
#endif
#if defined(KILN_X86) || defined(KILN_NEON) || defined(KILN_IMITATE_X86) || defined(KILN_IMITATE_ARM)
#define KILN_BYTE_PRODUCTS
#endif

namespace kiln::kernels::KILN_ISA {

/// The format of a byte product's first operand. Its second is signed.
#if defined(KILN_NEON) || defined(KILN_IMITATE_ARM)
constexpr Format kByteInput = Format::Int8;
#else
constexpr Format kByteInput = Format::UInt8;
#endif

/// VNNI, or Arm's dot product.
KILN_INLINE Ints add_byte_products(Ints sums, Vec a, Vec b) {
#if defined(KILN_AVX512)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(KILN_AVX2)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(KILN_NEON)
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
#else
  for (int i = 0; i < 4; ++i) sums += integer_of<kByteInput>(a, i) * integer_of<Format::Int8>(b, i);
#endif
  return sums;
}

#if defined(KILN_X86)
alignas(64) constexpr int32_t kPairsOfOnes[kMaxLanes] = {0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001,
                                                         0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001,
                                                         0x10001, 0x10001, 0x10001, 0x10001};

/// The same on any x86 CPU, but each half of a word saturates at 16 bits. The ones stay in memory, since a tile on AVX2
/// leaves no register for them.
KILN_INLINE Ints add_bounded_products(Ints sums, Vec a, Vec b) {
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(products)
               : "v"(a), "v"(b), "m"(*reinterpret_cast<const Ints*>(kPairsOfOnes)));
  return sums;
}
#endif

}  // namespace kiln::kernels::KILN_ISA
