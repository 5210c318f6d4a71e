# Makes src/<path> a library that may include only itself, the libraries it uses, and what those may include.
# A subfolder listed under WITHOUT is built apart, and may not be included.
function(kiln_library path)
  string(REPLACE "/" "_" name ${path})
  cmake_parse_arguments(PARSE_ARGV 1 library "" "" "USES;WITHOUT")
  set(folder ${PROJECT_SOURCE_DIR}/src/${path})
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.h)
  foreach(subfolder IN LISTS library_WITHOUT)
    list(FILTER files EXCLUDE REGEX "/src/${path}/${subfolder}/")
  endforeach()
  set(sources ${files})
  list(FILTER sources EXCLUDE REGEX "/src/kernels/simd/") # built once for each instruction set instead

  set(allowed ${name})
  foreach(used IN LISTS library_USES)
    get_target_property(inherited kiln_${used} KILN_ALLOWED)
    list(APPEND allowed ${inherited})
  endforeach()
  list(REMOVE_DUPLICATES allowed)
  list(JOIN allowed "|" pattern)
  set(stamp ${PROJECT_BINARY_DIR}/${name}.includes-checked)
  add_custom_command(
    OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} -DALLOWED=${pattern} -DWITHOUT=${library_WITHOUT}
            -P ${PROJECT_SOURCE_DIR}/cmake/check_includes.cmake
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${files} COMMENT "Checking the includes of ${name}" VERBATIM)

  # A command of the library itself would make its compiler wait until the libraries below it were built.
  add_custom_target(kiln_${name}_includes DEPENDS ${stamp})

  add_library(kiln_${name} STATIC ${sources})
  add_dependencies(kiln_${name} kiln_${name}_includes)
  set_target_properties(kiln_${name} PROPERTIES LINKER_LANGUAGE CXX)
  set_target_properties(kiln_${name} PROPERTIES KILN_ALLOWED "${allowed}")
  target_include_directories(kiln_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  list(TRANSFORM library_USES PREPEND kiln_)
  target_link_libraries(kiln_${name} PUBLIC ${library_USES})
endfunction()
