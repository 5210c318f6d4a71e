# Builds src/kernels/simd once for each instruction set, each in its own namespace. The CPU chooses at run time.
file(GLOB simd_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/simd/*.cpp)

function(kiln_instruction_set name lanes)
  add_library(kiln_simd_${name} OBJECT ${simd_sources})
  target_include_directories(kiln_simd_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(kiln_simd_${name} PRIVATE KILN_ISA=${name} KILN_LANES=${lanes})
  # A register tile needs -O3 in every build type: at -O2 it runs at under half the speed.
  target_compile_options(kiln_simd_${name} PRIVATE -O3 -g0 -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  if(KILN_SANITIZE)
    target_compile_options(kiln_simd_${name} PRIVATE -O0) # instrumenting the unrolled tiles takes minutes a file
  endif()
endfunction()

kiln_instruction_set(generic 4)
set(KILN_INSTRUCTION_SETS generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  kiln_instruction_set(avx2 8 -mavx2 -mfma -mf16c)
  # Without the tuning, GCC keeps addresses in vector registers, and moving them takes the FMA ports.
  kiln_instruction_set(avx512 16 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mf16c -mtune=skylake-avx512)
  list(APPEND KILN_INSTRUCTION_SETS avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  kiln_instruction_set(neon 4 -DKILN_USE_NEON)
  list(APPEND KILN_INSTRUCTION_SETS neon)
endif()
if(NOT KILN_INSTRUCTION_SETS STREQUAL "generic" AND NOT KILN_SANITIZE)
  target_compile_options(kiln_simd_generic PRIVATE -Os) # a last resort here
endif()
foreach(name IN LISTS KILN_INSTRUCTION_SETS)
  target_sources(kiln_kernels PRIVATE $<TARGET_OBJECTS:kiln_simd_${name}>)
endforeach()
