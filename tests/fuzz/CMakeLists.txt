# .safetensors files are read by that project's own library, so they have no fuzzer here.
add_library(kiln_fuzzing STATIC fuzzing.cpp json_mutator.cpp)
target_link_libraries(kiln_fuzzing PUBLIC kiln_api)

foreach(format kiln npy pt2 pte)
  add_executable(fuzz_${format} fuzz_${format}.cpp)
  target_link_libraries(fuzz_${format} PRIVATE kiln_fuzzing)
  target_link_options(fuzz_${format} PRIVATE -fsanitize=fuzzer)
endforeach()
