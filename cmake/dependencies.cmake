# Both libraries are used as headers alone. They come from the Python environment when it has them, else the system.
find_package(Threads REQUIRED)
if(KILN_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()

set(python_folders "")
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE python_folders)
endif()

# The folders are cached, so that a build for another Python compiles only the bindings again.
function(kiln_header_library target header python_subfolder)
  list(TRANSFORM python_folders APPEND "/${python_subfolder}" OUTPUT_VARIABLE hints)
  find_path(${target}_include ${header} HINTS ${hints} REQUIRED)
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${${target}_include})
endfunction()

kiln_header_library(kiln_fmt fmt/format.h cmeel.prefix/include)
kiln_header_library(kiln_json nlohmann/json.hpp nlohmann_json/include)
