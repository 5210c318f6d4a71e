#include "fuzzing.h"
#include "kiln/compile.h"
#include "kiln/executorch.h"

namespace kiln::fuzzing {

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string path = as_file({data, size});
  allowing_refusals([&] {
    summarize_executorch(path);
    list_executorch(path);
    exercise(compile_file(path, {.run = {.threads = 1}}));
  });
  return 0;
}

}  // namespace kiln::fuzzing
