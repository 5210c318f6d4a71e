find_package(nanobind CONFIG REQUIRED HINTS ${python_folders})

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
# From Python 3.12 on, one extension serves every version.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NOSTRIP ${binding_sources})
target_link_libraries(_core PRIVATE kiln_generate)
install(TARGETS _core LIBRARY DESTINATION torchkiln)

# The stub lands beside the extension, so that type checkers find it wherever that is built.
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()
set(stub ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_core.pyi)
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(FILES ${stub} DESTINATION torchkiln)
