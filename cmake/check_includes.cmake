# Fails if a file under FOLDER includes a room that the pattern ALLOWED does not name.
# Every room may use the public headers that need nothing but `core`; the other public headers belong to `api`.
file(GLOB_RECURSE files ${FOLDER}/*.cpp ${FOLDER}/*.h)
string(REPLACE "api" "api|kiln" ALLOWED "${ALLOWED}")
foreach(file IN LISTS files)
  file(STRINGS ${file} includes REGEX "^#include \"")
  list(FILTER includes EXCLUDE REGEX "\"((${ALLOWED})/[a-z0-9_/]+|kiln/(atomic_file|dtype|error|interrupt|npy|optimizer|tensor))\\.h\"")
  if(includes)
    message(FATAL_ERROR "${file} may use only ${ALLOWED}, but has ${includes}")
  endif()
endforeach()
