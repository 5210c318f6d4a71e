# What is installed for programs without Python: all of Kiln as a static library, the engine alone as a shared one
# with the C API, and kiln-run.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(kiln_c_api OBJECT src/native/c_api.cpp)
target_include_directories(kiln_c_api PRIVATE include)
set_target_properties(kiln_c_api PROPERTIES UNITY_BUILD OFF) # GCC warns of its private types in an included file

get_target_property(parts kiln_generate KILN_ALLOWED)
list(TRANSFORM KILN_INSTRUCTION_SETS PREPEND simd_ OUTPUT_VARIABLE vector_parts)
list(APPEND parts ${vector_parts} c_api)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:kiln_\\0>")
add_library(kiln STATIC ${parts})
set_target_properties(kiln PROPERTIES LINKER_LANGUAGE CXX)
target_compile_features(kiln INTERFACE cxx_std_20)
target_link_libraries(kiln PUBLIC Threads::Threads)

# The linker takes only what the C API reaches, which leaves out the importers and exporters.
add_library(kiln_c SHARED $<TARGET_OBJECTS:kiln_c_api>)
target_link_libraries(kiln_c PRIVATE kiln)
set_target_properties(kiln_c PROPERTIES EXPORT_NAME c SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT APPLE)
  target_link_options(kiln_c PRIVATE LINKER:--gc-sections LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/native/exports.map)
endif()

foreach(library kiln kiln_c)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

add_executable(kiln-run src/native/kiln_run.cpp)
target_link_libraries(kiln-run PRIVATE kiln)

set(native COMPONENT native)
if(SKBUILD)
  list(APPEND native EXCLUDE_FROM_ALL) # a wheel has no use for them
endif()
install(TARGETS kiln kiln_c kiln-run EXPORT kiln ARCHIVE ${native} LIBRARY ${native} RUNTIME ${native})
install(DIRECTORY include/kiln TYPE INCLUDE ${native})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
install(EXPORT kiln NAMESPACE kiln:: FILE kiln-targets.cmake DESTINATION ${package} ${native})
write_basic_package_version_file(kiln-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kiln-config.cmake ${PROJECT_BINARY_DIR}/kiln-config-version.cmake DESTINATION ${package} ${native})

file(RELATIVE_PATH PC_INCLUDE ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM CMAKE_CXX_IMPLICIT_LINK_LIBRARIES PREPEND -l OUTPUT_VARIABLE PC_RUNTIME)
list(FILTER PC_RUNTIME INCLUDE REGEX "^-l(stdc\\+\\+|c\\+\\+|m)$")
list(JOIN PC_RUNTIME " " PC_RUNTIME)
configure_file(cmake/kiln.pc.in kiln.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig ${native})
