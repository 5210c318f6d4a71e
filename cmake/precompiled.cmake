# Reading the standard library and the JSON library is over a third of most files' compile time, so it is done once.
option(KILN_PRECOMPILE "Use precompiled headers" ON)

set(standard_headers <algorithm> <array> <cmath> <functional> <map> <memory> <mutex> <numeric> <optional> <set> <span>
                     <string> <variant> <vector>)

function(kiln_precompile target)
  get_target_property(is_one_unit ${target} UNITY_BUILD)
  if(KILN_PRECOMPILE AND NOT is_one_unit)
    target_precompile_headers(${target} PRIVATE ${standard_headers} ${ARGN})
  endif()
endfunction()
