# flatc and its headers must be of one release, so the headers are looked for beside it first. No library is linked.
list(TRANSFORM python_folders APPEND "/flatc/bin" OUTPUT_VARIABLE flatc_hints)
find_program(KILN_FLATC flatc HINTS ${flatc_hints} REQUIRED)
cmake_path(GET KILN_FLATC PARENT_PATH flatc_folder)
find_path(KILN_FLATBUFFERS_HEADERS flatbuffers/flatbuffers.h HINTS ${flatc_folder}/../include REQUIRED)

# Compiles every schema in a library. src/a/b/name.fbs is then included as <a/b/name_generated.h>.
function(kiln_compile_schemas library)
  file(GLOB_RECURSE schemas CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/${library}/*.fbs)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  foreach(schema IN LISTS schemas)
    cmake_path(GET schema PARENT_PATH folder)
    cmake_path(GET schema STEM name)
    set(header ${generated}/${folder}/${name}_generated.h)
    add_custom_command(
      OUTPUT ${header}
      COMMAND ${KILN_FLATC} --cpp --cpp-std c++17 --scoped-enums --no-warnings -o ${generated}/${folder}
              ${PROJECT_SOURCE_DIR}/src/${schema}
      DEPENDS ${PROJECT_SOURCE_DIR}/src/${schema} COMMENT "Compiling the schema ${schema}" VERBATIM)
    list(APPEND headers ${header})
  endforeach()
  add_custom_target(kiln_${library}_schemas DEPENDS ${headers})
  add_dependencies(kiln_${library} kiln_${library}_schemas)
  target_include_directories(kiln_${library} SYSTEM PUBLIC ${generated} ${KILN_FLATBUFFERS_HEADERS})
endfunction()
