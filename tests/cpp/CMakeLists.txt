if(NOT CMAKE_CROSSCOMPILING)
  find_package(GTest QUIET)
endif()
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 GIT_SHALLOW ON)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  FetchContent_MakeAvailable(googletest)
endif()
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
if(CMAKE_CROSSCOMPILING)
  # Only the engine differs between CPUs.
  list(FILTER test_sources EXCLUDE REGEX "native_test|generate_test")
  add_executable(kiln_tests ${test_sources})
  target_compile_options(kiln_tests PRIVATE -O0)
  kiln_precompile(kiln_tests <gtest/gtest.h> <random>)
  target_link_libraries(kiln_tests PRIVATE kiln_engine_cpu GTest::gtest_main)
  return()
endif()

# The AVX2 and AVX-512 tiles, and the bfloat16, VNNI, AMX and Arm products, on the generic vector type, so that every CPU tests them.
kiln_instruction_set(generic8 8 -DKILN_IMITATE_X86)
kiln_instruction_set(generic16 16 -DKILN_IMITATE_ARM -DKILN_IMITATE_AMX)
if(NOT KILN_SANITIZE)
  target_compile_options(kiln_simd_generic8 PRIVATE -O1)
  target_compile_options(kiln_simd_generic16 PRIVATE -O1)
endif()

add_executable(kiln_tests ${test_sources})
target_compile_options(kiln_tests PRIVATE -O0)
kiln_precompile(kiln_tests <gtest/gtest.h> <random>)
set_source_files_properties(harness.cpp matrix_kernel_test.cpp PROPERTIES COMPILE_DEFINITIONS KILN_TEST_WIDE_VECTORS)
set_source_files_properties(native_test.cpp generate_test.cpp PROPERTIES COMPILE_DEFINITIONS KILN_TEST_FILES="${PROJECT_SOURCE_DIR}/tests/files")
target_link_libraries(kiln_tests PRIVATE kiln_c_api kiln_generate kiln_simd_generic8 kiln_simd_generic16 GTest::gtest_main)
gtest_discover_tests(kiln_tests DISCOVERY_MODE PRE_TEST)

if(NOT KILN_SANITIZE)
  foreach(name IN LISTS KILN_INSTRUCTION_SETS)
    add_test(NAME Symbols.${name}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAME=${name} "-DOBJECTS=$<TARGET_OBJECTS:kiln_simd_${name}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  endforeach()
  add_test(NAME Package.BuildsAndRunsTheExamples
           COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DGENERATOR=${CMAKE_GENERATOR}
                   -DLIBDIR=${CMAKE_INSTALL_LIBDIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_package.cmake)
  set_tests_properties(Package.BuildsAndRunsTheExamples PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)
endif()

add_test(NAME Libraries.RefuseAForbiddenInclude
         COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/src/engine -DALLOWED=engine|core
                 -P ${PROJECT_SOURCE_DIR}/cmake/check_includes.cmake)
set_tests_properties(Libraries.RefuseAForbiddenInclude PROPERTIES PASS_REGULAR_EXPRESSION "may[ \n]+use[ \n]+only")
