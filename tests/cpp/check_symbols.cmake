# An inline function that one instruction set's objects share with the rest could be picked by the linker for all.
list(FILTER OBJECTS EXCLUDE REGEX "\\.[gp]ch$")
execute_process(COMMAND ${NM} --defined-only --extern-only --demangle ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9a-f]+ [TWi] [^\n]*" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "nm listed no functions")
endif()
list(FILTER symbols EXCLUDE REGEX "kiln::kernels::${NAME}::")
if(symbols)
  message(FATAL_ERROR "The ${NAME} objects define symbols outside their namespace: ${symbols}")
endif()
